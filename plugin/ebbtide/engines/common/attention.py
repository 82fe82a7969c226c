"""Which attention layers our kernels can take, and which batches they run faster."""

import torch

from ebbtide.engines.common.rules import NEEDS_HOPPER
from ebbtide.ops.attention import HEAD_SIZES, MAX_DECODE_TOKENS, max_decode_tokens
from ebbtide.ops.library import has_warpgroup_mma, unsupported_device_reason

# By head size, the tokens times keys up to which our prefill's fixed costs outweigh its gain.
SHORT_PREFILL = {64: 1 << 20, 128: 1 << 20, 256: 1 << 17}


def head_size_limit(key_size: int, value_size: int) -> str | None:
    if key_size not in HEAD_SIZES or value_size != key_size:
        return f"the head size isn't {', '.join(map(str, HEAD_SIZES[:-1]))} or {HEAD_SIZES[-1]}"
    return None


def gpu_limit() -> str | None:
    if problem := unsupported_device_reason(torch.device("cuda")):
        return problem
    return None if has_warpgroup_mma(torch.cuda.current_device()) else NEEDS_HOPPER


def is_short_prefill(longest_query: int, work: int, head_size: int, group: int) -> bool:
    """Whether FlashAttention-3 runs a batch faster. `work` is its tokens times its most keys."""
    if longest_query <= max_decode_tokens(group):
        return False
    if longest_query <= MAX_DECODE_TOKENS and head_size < 256:  # too many rows for our decode
        return True
    return work <= SHORT_PREFILL[head_size]
