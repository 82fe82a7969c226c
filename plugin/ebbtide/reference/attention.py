"""Paged attention in plain PyTorch: in float64 if `out` is, and otherwise in fp32."""

import itertools

import torch
from torch import Tensor

LOGITS_AT_ONCE = 1 << 26


def paged_attention(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens: Tensor | None,
    max_query_len: int,
    scale: float,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    split_keys: bool,
    max_seq_len: int | None = None,
    plan_buffer: Tensor | None = None,
    plan_signature: Tensor | None = None,
) -> None:
    dtype = torch.promote_types(out.dtype, torch.float32)
    heads, kv_heads = q.shape[1], k_cache.shape[2]
    bounds = range(len(q) + 1) if cu_seqlens is None else cu_seqlens.clamp(0, len(q)).tolist()
    lengths = seq_lens.clamp(min=0).long().clamp(max=block_table.shape[1] * k_cache.shape[1])

    for (start, end), pages, length in zip(
        itertools.pairwise(bounds), block_table, lengths.tolist(), strict=True
    ):
        if end <= start:
            continue
        first_position = length - (end - start)
        first_key = max(first_position - window + 1, 0) if window else 0
        keys = torch.arange(first_key, length, device=q.device)
        k = _scaled(_gather(k_cache, pages, keys, dtype), k_scale)
        v = _scaled(_gather(v_cache, pages, keys, dtype), v_scale)

        step = max(LOGITS_AT_ONCE // (heads * max(len(keys), 1)), 1)
        for first in range(start, end, step):
            tokens = slice(first, min(first + step, end))
            queries = _scaled(q[tokens].to(dtype).unflatten(1, (kv_heads, -1)), q_scale)
            logits = torch.einsum("thgd,khd->hgtk", queries, k).mul_(scale)
            if softcap:
                logits = logits.div_(softcap).tanh_().mul_(softcap)
            positions = torch.arange(len(queries), device=q.device) + first - start + first_position
            logits.masked_fill_(_masked(positions[:, None] - keys, causal, window), -torch.inf)

            total = logits.logsumexp(-1)
            if sinks is not None:
                total = total.logaddexp(sinks.to(dtype).reshape(kv_heads, -1, 1))
            weights = logits.sub_(total.masked_fill(total.isneginf(), 0)[..., None]).exp_()
            out[tokens] = torch.einsum("hgtk,khd->thgd", weights, v).flatten(1, 2)
            if lse is not None:
                lse[tokens] = total.flatten(0, 1).T


def _gather(cache: Tensor, pages: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    """Reads a sequence's cache at the positions `keys`. A page outside the pool reads as zeros."""
    page = pages[keys // cache.shape[1]].long()
    missing = (page < 0) | (page >= len(cache))
    raw = cache.view(torch.uint8)[page.masked_fill(missing, 0), keys % cache.shape[1]]
    return raw.masked_fill_(missing[:, None, None], 0).view(cache.dtype).to(dtype)


def _scaled(values: Tensor, scales: Tensor | None) -> Tensor:
    """Applies one scale, or one for each KV head, which is the second axis of `values`."""
    return values if scales is None else values * scales.reshape(-1, *[1] * (values.ndim - 2))


def _masked(distance: Tensor, causal: bool, window: int | None) -> Tensor:
    masked = (distance < 0) & causal
    return masked | (distance.abs() >= window) if window else masked
