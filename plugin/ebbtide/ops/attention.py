"""Attention over a paged FP8 cache."""

import torch
from torch import Tensor

from ebbtide.ops.library import register_reference
from ebbtide.reference import attention

HEAD_SIZES = (64, 128, 256)
MAX_DECODE_TOKENS, MAX_DECODE_ROWS = 16, 48
MIXED_DECODE_ROWS = 32  # in a batch that also has prefills, if keys may be split
TWO_PART_ROWS = 64  # the most with which a verify's queries and probabilities always have two parts
PREFILL_PAGE_MULTIPLE = 16
PLAN_BYTES = 1 << 20  # enough for about two million query rows to a KV head
PLAN_SIGNATURE_WORDS = 17

register_reference("paged_attention", attention.paged_attention)


def max_decode_tokens(group: int, rows: int = MAX_DECODE_ROWS) -> int:
    """The most new tokens in a decode, for `group` query heads to a KV head.

    A longer sequence goes to the prefill kernel, on a GPU that has one.
    """
    return min(MAX_DECODE_TOKENS, rows // group)


class AttentionPlan:
    """Lets the layers of one forward pass share the schedule of prefills and wide verifies.

    It stands for the values in `seq_lens` and `cu_seqlens`, so make a new one for each pass.
    """

    def __init__(self) -> None:
        self._memory: tuple[Tensor, ...] = ()
        self._lengths: tuple[Tensor | None, ...] = ()

    def _memory_for(self, q: Tensor) -> tuple[Tensor, ...]:
        """The queue's buffer, and the signature of the call that filled it."""
        return self._memory or (
            q.new_empty(PLAN_BYTES, dtype=torch.uint8),
            torch.zeros(PLAN_SIGNATURE_WORDS, dtype=torch.int64, device="cpu"),
        )

    def _keep_if_first(self, memory: tuple[Tensor, ...], *lengths: Tensor | None) -> None:
        """The signature knows the lengths by their addresses, so no other tensor may get those."""
        if not self._memory:
            self._memory, self._lengths = memory, lengths


def _may_be_queued(q: Tensor, k_cache: Tensor, tokens: int) -> bool:
    """Whether a sequence is too long for the decode kernel. The op reports any wrong shape."""
    if q.dim() != 3 or k_cache.dim() != 4 or not q.numel():
        return False
    return tokens > MAX_DECODE_TOKENS or tokens * q.shape[1] > MAX_DECODE_ROWS * k_cache.shape[2]


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    max_query_len: int | None = None,
    max_seq_len: int | None = None,
    scale: float | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    split_keys: bool = True,
    plan: AttentionPlan | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Attention for a ragged batch of decodes, verifies and prefills, in any order.

    The keys and values of a sequence's new tokens must already be in the cache, at its end.

    Args:
        q: `[tokens, heads, head_size]`, in bf16, fp16 or e4m3.
        k_cache, v_cache: `[pages, page_size, kv_heads, head_size]`, in e4m3.
        block_table: int32 `[sequences, columns]`, each sequence's pages.
        seq_lens: int32 `[sequences]`, each sequence's number of keys, new ones included.
        cu_seqlens: int32 `[sequences + 1]`, where each sequence starts in q. By default, each has
            one token.
        max_query_len: The most new tokens of any sequence. It only chooses the kernel, so a wrong
            value is safe.
        max_seq_len: The most keys of any sequence, by default all that the table could hold. It
            lets short sequences skip a plan, except in a CUDA graph. A wrong value is safe.
        scale: Multiplies the logits. By default, `head_size ** -0.5`.
        q_scale, k_scale, v_scale: fp32, one value or `[kv_heads]`. Each multiplies its tensor.
        window: A query sees only keys that are fewer than this many positions away.
        softcap: Logits become `softcap * tanh(logit / softcap)`.
        sinks: `[heads]`, the logit of one more key, whose value is zero.
        split_keys: Lets CTAs share a sequence's keys. Without it a result doesn't depend on the
            other sequences, and a small batch is slow.
        plan: One object for all the layers of a forward pass. The first leaves its schedule there
            for the others.
        out: Shaped as q, in bf16 or fp16. By default it has q's dtype, or bf16 for an e4m3 q.
        lse: fp32 `[tokens, heads]`, which gets the logits' log-sum-exp.

    Returns:
        `out`.
    """
    if out is None:
        out = q.new_empty(q.shape, dtype=torch.float16 if q.dtype == torch.half else torch.bfloat16)
    if scale is None:
        scale = max(q.shape[-1:].numel(), 1) ** -0.5
    if max_query_len is None:
        max_query_len = q.shape[:1].numel()
    shared: tuple[Tensor, ...] = ()
    if plan and seq_lens.numel() and _may_be_queued(q, k_cache, max_query_len):
        shared = plan._memory_for(q)
    torch.ops.ebbtide.paged_attention.default(
        *(out, lse, q, k_cache, v_cache, block_table, seq_lens, cu_seqlens, max_query_len, scale),
        *(q_scale, k_scale, v_scale, causal, window, softcap, sinks, split_keys, max_seq_len),
        *shared,
    )
    if plan and shared:
        plan._keep_if_first(shared, seq_lens, cu_seqlens)
    return out
