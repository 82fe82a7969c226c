"""Which layers and batches our kernels can take, and take faster than an engine's."""

import torch

from ebbtide.ops import mamba
from ebbtide.ops.attention import HEAD_SIZES, MAX_DECODE_TOKENS, max_decode_tokens
from ebbtide.ops.delta import CONV_WIDTHS, FLOAT_TYPES, HEAD_DIMS, MAX_STEP_TOKENS
from ebbtide.ops.library import has_warpgroup_mma, why_no_kernels

CHUNKED_HEAD_SIZE = 128
NEEDS_HOPPER = "needs a Hopper GPU, and a build for 9.0a"
# By head size, the tokens times keys up to which our prefill's fixed costs outweigh its gain.
SHORT_PREFILL = {64: 1 << 20, 128: 1 << 20, 256: 1 << 17}


def why_not_fused(conv_width: int, activation: str, drafts: int) -> str | None:
    """Why the kernels that include the conv can't take a layer's steps."""
    if conv_width not in CONV_WIDTHS:
        return f"conv width {conv_width} is not among {CONV_WIDTHS}"
    if activation not in ("silu", "swish"):
        return f"the conv's activation is {activation}, not SiLU"
    if drafts >= MAX_STEP_TOKENS:
        return f"{drafts} draft tokens are more than {MAX_STEP_TOKENS - 1}"
    return None


def why_no_steps(key_dim: int, value_dim: int, pools: tuple[torch.dtype, ...]) -> str | None:
    """For a GDN or KDA layer."""
    if key_dim not in HEAD_DIMS or value_dim not in HEAD_DIMS:
        return f"head sizes {key_dim} and {value_dim} are not among {HEAD_DIMS}"
    if any(dtype not in FLOAT_TYPES for dtype in pools):
        return f"the state's types are {pools}"
    return None


def why_no_mamba_log(head_size: int, state_size: int) -> str | None:
    if head_size not in mamba.HEAD_DIMS:
        return f"the log has no layout for head size {head_size}"
    if state_size not in mamba.STATE_SIZES:
        return f"the log has no layout for state size {state_size}"
    return None


def why_no_chunks(dtype: torch.dtype, key_dim: int, value_dim: int) -> str | None:
    """Without its chunked kernel the op goes token by token, which is slow for long prompts."""
    if key_dim != CHUNKED_HEAD_SIZE or value_dim != CHUNKED_HEAD_SIZE:
        return f"head sizes {key_dim} and {value_dim} aren't both {CHUNKED_HEAD_SIZE}"
    if dtype != torch.bfloat16:
        return "needs --dtype bfloat16"
    if torch.cuda.is_available() and not has_warpgroup_mma(torch.cuda.current_device()):
        return NEEDS_HOPPER
    return None


def why_no_attention_heads(key_size: int, value_size: int) -> str | None:
    if key_size not in HEAD_SIZES or value_size != key_size:
        return f"the head size isn't {', '.join(map(str, HEAD_SIZES[:-1]))} or {HEAD_SIZES[-1]}"
    return None


def why_no_attention_on_this_gpu() -> str | None:
    if problem := why_no_kernels(torch.device("cuda")):
        return problem
    return None if has_warpgroup_mma(torch.cuda.current_device()) else NEEDS_HOPPER


def is_short_prefill(longest_query: int, work: int, head_size: int, group: int) -> bool:
    """Whether FlashAttention-3 is the faster. `work` is the tokens times the most keys."""
    if longest_query <= max_decode_tokens(group):
        return False
    if longest_query <= MAX_DECODE_TOKENS and head_size < 256:  # a verify with many rows
        return True
    return work <= SHORT_PREFILL[head_size]
