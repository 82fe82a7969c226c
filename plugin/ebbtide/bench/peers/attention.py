"""Paged attention in vLLM's FlashAttention and FlashInfer's XQA."""

from functools import partial

import torch

from ebbtide.bench.suite import Call
from ebbtide.checks.attention_cases import FLOAT8
from ebbtide.checks.draw import Arguments

XQA_WORKSPACE_BYTES = 128 << 20


def flash_attention_4(splits: int, a: Arguments) -> Call:
    """It takes no scales, and has FP8 on Hopper from vLLM 0.36."""
    return _flash_attention(a, num_splits=splits, fa_version=4)


def flash_attention_3(splits: int, a: Arguments) -> Call:
    from vllm.vllm_flash_attn import get_scheduler_metadata

    lengths, (_, page_size, kv_heads, head_size) = a["seq_lens"], a["k_cache"].shape
    schedule = get_scheduler_metadata(
        *(len(lengths), a["max_query_len"], int(lengths.max())),
        *(a["q"].shape[1], kv_heads, head_size, lengths, FLOAT8),
        cu_seqlens_q=a["cu_seqlens"],
        page_size=page_size,
        causal=True,
        num_splits=splits,
    )
    one = a["q"].new_ones((), dtype=torch.float32)
    scales = {
        f"{name}_descale": a.get(f"{name}_scale", one).expand(len(lengths), kv_heads)
        for name in "qkv"
    }
    return _flash_attention(
        a, **scales, scheduler_metadata=schedule, num_splits=splits, fa_version=3
    )


def _flash_attention(a: Arguments, **options: object) -> Call:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    return partial(
        flash_attn_varlen_func,
        *(a[name].to(FLOAT8) for name in ("q", "k_cache", "v_cache")),
        out=a["out"],
        block_table=a["block_table"],
        cu_seqlens_q=a["cu_seqlens"],
        max_seqlen_q=a["max_query_len"],
        seqused_k=a["seq_lens"],
        max_seqlen_k=int(a["seq_lens"].max()),
        causal=True,
        **options,
    )


def xqa(a: Arguments) -> Call:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    q, lengths, tokens = a["q"], a["seq_lens"], a["max_query_len"]
    # A token's mask has a bit for each new token that it may see.
    bits = lengths.new_tensor([(2 << token) - 1 for token in range(tokens)])
    return partial(
        xqa_batch_decode_with_kv_cache,
        q,
        (a["k_cache"].contiguous(), a["v_cache"].contiguous()),
        q.new_zeros(XQA_WORKSPACE_BYTES, dtype=torch.uint8),
        *(a["block_table"], lengths, int(lengths.max()), q.shape[-1] ** -0.5),
        out=a["out"].unflatten(0, (-1, tokens)) if tokens > 1 else a["out"],
        q_len_per_req=tokens,
        mask=bits.repeat(len(lengths), 1)[..., None].view(torch.uint16) if tokens > 1 else None,
    )
