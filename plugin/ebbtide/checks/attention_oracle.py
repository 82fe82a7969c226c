"""Measures paged attention against float64."""

import itertools

import torch
from torch import Tensor

from ebbtide import paged_attention
from ebbtide.checks.draw import Arguments
from ebbtide.checks.oracle import with_defaults
from ebbtide.ops.attention import (
    MIXED_DECODE_ROWS,
    PREFILL_PAGE_MULTIPLE,
    TWO_PART_ROWS,
    max_decode_tokens,
)
from ebbtide.ops.library import has_warpgroup_mma
from ebbtide.reference import attention

# An output row's error may be this share of its norm, on top of the output's own rounding. Each
# is set by how a kernel rounds its probabilities: to fp16, to two e4m3 parts, or to one.
DECODE_ERROR = torch.finfo(torch.float16).eps
TWO_PART_ERROR = torch.finfo(torch.bfloat16).eps
PREFILL_ERROR = torch.finfo(torch.float8_e4m3fn).eps / 2
PEER_ERROR_RATIO = 1.1  # our error over FlashAttention's, at most


def expected(arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp in float64, with NaN for tokens of no sequence."""
    q = arguments["q"]
    out = torch.full_like(q, torch.nan, dtype=torch.float64)
    given: Arguments = with_defaults(paged_attention, arguments) | {
        "out": out,
        "lse": out[..., 0].clone(),
    }
    del given["plan"]
    if given["scale"] is None:
        given["scale"] = q.shape[-1] ** -0.5
    attention.paged_attention(**given)
    return out, given["lse"]


def error_shares(arguments: Arguments) -> Tensor:
    """Each token's limit, by the kernel that the launcher gives it to."""
    q, given = arguments["q"], arguments.get("cu_seqlens")
    _, page_size, kv_heads, _ = arguments["k_cache"].shape
    group = q.shape[1] // kv_heads
    most = max_decode_tokens(group)
    longest = arguments.get("max_query_len")
    longest = min(len(q) if longest is None else longest, 1 if given is None else len(q))
    shares = torch.full((len(q),), DECODE_ERROR, device=q.device)
    if (
        q.is_cuda
        and has_warpgroup_mma(q.device.index)
        and page_size % PREFILL_PAGE_MULTIPLE == 0
        and longest > most
    ):
        if arguments.get("split_keys", True):
            if longest <= max_decode_tokens(group, TWO_PART_ROWS):
                return shares.fill_(TWO_PART_ERROR)
            is_uniform = len(arguments["seq_lens"]) * longest == len(q)
            most = 0 if is_uniform else max_decode_tokens(group, MIXED_DECODE_ROWS)
        bounds = range(len(q) + 1) if given is None else given.clamp(0, len(q)).tolist()
        for start, end in itertools.pairwise(bounds):
            shares[start:end] = PREFILL_ERROR if end - start > most else DECODE_ERROR
    return shares


def error_in_tolerances(arguments: Arguments, exact: Tensor) -> float:
    """The worst row's error in `arguments["out"]`, where 1 is its kernel's limit."""
    out = arguments["out"]
    if not torch.equal(out.isnan(), exact.isnan()):
        return torch.inf
    limits, exact = torch.finfo(out.dtype), exact.nan_to_num()
    share = error_shares(arguments)[:, None]
    norms = exact.abs().clamp(min=limits.smallest_normal).norm(dim=-1)
    errors = (out.double().nan_to_num() - exact).norm(dim=-1) / norms / (share + limits.eps / 2)
    return float(errors.max()) if errors.numel() else 0.0


def error(arguments: Arguments) -> float:
    """Runs the op and gives its `error_in_tolerances`."""
    exact, _ = expected(arguments)
    paged_attention(**arguments)
    return error_in_tolerances(arguments, exact)
