"""Each library's attention, given the same values. What a layer doesn't repeat is done ahead."""

from functools import partial

import torch
from torch import Tensor

from ebbtide import paged_attention
from ebbtide.bench.contenders import Builder, Call
from ebbtide.checks.attention_cases import FLOAT8
from ebbtide.checks.draw import Arguments

FA3_FP8, FA3_BF16, XQA = PEERS = ("FA3 FP8", "FA3 bf16", "XQA")
# The most parts into which FA3 splits keys: its own choice, and vLLM's under CUDA graphs.
FA3_SPLITS = (0, 32)
XQA_WORKSPACE_BYTES = 128 << 20


def builders(prefill: bool) -> dict[tuple[str, int], Builder]:
    """By name and setting. A peer that isn't installed raises when it is built."""
    chosen: dict[tuple[str, int], Builder] = {("ebbtide", 0): ours}
    for splits in FA3_SPLITS[: 1 if prefill else None]:
        chosen[FA3_FP8, splits] = partial(flash_attention, FLOAT8, splits)
        chosen[FA3_BF16, splits] = partial(flash_attention, torch.bfloat16, splits)
    return chosen if prefill else chosen | {(XQA, 0): _xqa}


def ours(a: Arguments) -> Call:
    return partial(paged_attention, **a)


def flash_attention(dtype: torch.dtype, splits: int, a: Arguments) -> Call:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    q, k, v = (a[name].to(dtype) for name in ("q", "k_cache", "v_cache"))
    lengths, bounds, longest = a["seq_lens"], a["cu_seqlens"], a["max_query_len"]
    keys, (_, page_size, kv_heads, head_size) = int(lengths.max()), k.shape
    schedule = get_scheduler_metadata(
        *(len(lengths), longest, keys, q.shape[1], kv_heads, head_size, lengths, dtype),
        cu_seqlens_q=bounds,
        page_size=page_size,
        causal=True,
        num_splits=splits,
    )
    one = q.new_ones((), dtype=torch.float32)
    scales = {
        f"{name}_descale": a.get(f"{name}_scale", one).expand(len(lengths), kv_heads)
        for name in ("qkv" if dtype == FLOAT8 else "")
    }
    return partial(
        flash_attn_varlen_func,
        **{"q": q, "k": k, "v": v, "out": a["out"], "block_table": a["block_table"], **scales},
        cu_seqlens_q=bounds,
        max_seqlen_q=longest,
        seqused_k=lengths,
        max_seqlen_k=keys,
        causal=True,
        scheduler_metadata=schedule,
        num_splits=splits,
        fa_version=3,
    )


def _xqa(a: Arguments) -> Call:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    q, lengths, tokens = a["q"], a["seq_lens"], a["max_query_len"]
    return partial(
        xqa_batch_decode_with_kv_cache,
        q,
        (a["k_cache"].contiguous(), a["v_cache"].contiguous()),
        q.new_zeros(XQA_WORKSPACE_BYTES, dtype=torch.uint8),
        *(a["block_table"], lengths, int(lengths.max()), q.shape[-1] ** -0.5),
        out=a["out"].unflatten(0, (-1, tokens)) if tokens > 1 else a["out"],
        q_len_per_req=tokens,
        mask=_causal_bits(len(lengths), tokens, q.device) if tokens > 1 else None,
    )


def _causal_bits(batch: int, tokens: int, device: torch.device) -> Tensor:
    rows = torch.tensor([(2 << token) - 1 for token in range(tokens)], dtype=torch.int32)
    return rows.to(device).repeat(batch, 1)[..., None].view(torch.uint16)
