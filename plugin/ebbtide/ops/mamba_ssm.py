"""A drop-in for the forward pass of mamba-ssm's chunked scan, over `prefill_mamba`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ebbtide.ops.drop_in import refuse_gradient, require_packing, require_rank, require_same_tokens
from ebbtide.ops.mamba import prefill_mamba


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Mamba-2's scan, as mamba-ssm's function of this name, with no backward pass.

    Args:
        x, z: `[batch, tokens, heads, dim]`. x is bfloat16 or float16.
        dt: `[batch, tokens, heads]`.
        B, C: `[batch, tokens, groups, dstate]`.
        chunk_size: Changes nothing.
        initial_states: `[batch, heads, dim, dstate]`, for each row's first sequence.
        seq_idx: `[batch, tokens]`. A new sequence starts from zeros wherever this changes, and at a
            row's start if it isn't 0 there. Finding those places waits for the GPU.
        cu_seqlens: Counts only with `return_varlen_states`, and then gives those places instead.

    Returns:
        The output, shaped as x. If asked for, a tuple adds each row's last state in float32, and
        then each sequence's in x's dtype.
    """
    refuse_gradient(x, dt, A, B, C, D, z, dt_bias, initial_states)
    for name, tensor in {"x": x, "dt": dt, "B": B, "C": C}.items():
        require_rank(name, tensor, 3 if name == "dt" else 4)
    require_same_tokens(x=x, dt=dt, B=B, C=C)
    shape = (len(x), *x.shape[2:], B.shape[3])
    _require_shape("z", z, x.shape)
    _require_shape("seq_idx", seq_idx, x.shape[:2])
    _require_shape("initial_states", initial_states, shape)
    if return_varlen_states:
        if cu_seqlens is None:
            raise ValueError("ebbtide: return_varlen_states needs cu_seqlens")
        require_packing(cu_seqlens, len(x))

    starts, row_starts = _sequences(x, seq_idx, cu_seqlens if return_varlen_states else None)
    states = x.new_zeros((len(starts) - 1, *shape[1:]), dtype=torch.float32)
    if initial_states is not None:
        if seq_idx is not None:
            is_new = seq_idx[:, :1].any(1).view(-1, 1, 1, 1)
            initial_states = initial_states.masked_fill(is_new, 0)
        states[row_starts[:-1]] = initial_states.float()
    out = prefill_mamba(
        *(_as_rows(x), dt.flatten(0, 1), A, _as_rows(B), _as_rows(C), states),
        cu_seqlens=starts.int(),
        D=D,
        dt_bias=dt_bias,
        dt_softplus=dt_softplus,
        dt_limit=dt_limit,
    ).view(x.shape)
    if z is not None:
        out = (out * F.silu(z.float())).to(x.dtype)
    finals = [states[row_starts[1:] - 1]] if return_final_states else []
    each = [states.to(x.dtype)] if return_varlen_states else []
    return (out, *finals, *each) if finals or each else out


def _sequences(
    x: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each sequence's first token, and each row's first sequence. Both end with their total."""
    rows, tokens = torch.arange(len(x) + 1, device=x.device), x.shape[1]
    if cu_seqlens is not None:
        return cu_seqlens, rows * (len(cu_seqlens) - 1)
    if seq_idx is None or not tokens:
        return rows * tokens, rows
    is_start = F.pad(seq_idx.diff() != 0, (1, 0), value=True).flatten()
    starts = F.pad(is_start, (0, 1), value=True).nonzero()[:, 0]
    return starts, torch.searchsorted(starts, rows * tokens)


def _as_rows(tensor: Tensor) -> Tensor:
    """A conv usually leaves the tokens last, and the kernel is slow on that layout."""
    return (tensor if tensor.stride(3) == 1 else tensor.contiguous()).flatten(0, 1)


def _require_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None:
        require_rank(name, tensor, len(shape))
        if tensor.shape != shape:
            raise ValueError(
                f"ebbtide: {name} must have shape {list(shape)}, got {list(tensor.shape)}"
            )
