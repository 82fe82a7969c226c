"""Mamba-2's selective state update, with FlashInfer's arguments."""

import torch
from torch import Tensor

from ebbtide.ops.library import register_reference
from ebbtide.reference import ssu as reference

BACKENDS = ("auto", "flashinfer", "cake")

register_reference("selective_state_update", reference.selective_state_update)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    state_scale: Tensor | None = None,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    intermediate_state_scales: Tensor | None = None,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
    cache_steps: int = 0,
    algorithm: str = "auto",
    dst_state_batch_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    backend: str = "auto",
    retrieve_parent_token: Tensor | None = None,
) -> Tensor:
    """Runs `S = exp(A dt) S + dt x B'; y = (S C + D x) silu(z)` over each sequence's tokens.

    A drop-in for `flashinfer.mamba.selective_state_update`. With one head, the head and group axes
    may be left out. Indices are int32 or int64.

    Args:
        state: The pool, `[slots, heads, dim, dstate]`.
        x, dt, z: `[sequences, heads, dim]`, `[sequences, tokens, heads, dim]` or, with
            `cu_seqlens`, `[tokens, heads, dim]`.
        A: `[heads, dim, dstate]`; fastest with stride 0 along dstate.
        B, C: As x, but ending in `[groups, dstate]`.
        D, dt_bias: `[heads, dim]`.
        state_batch_indices: The slots to start from: `[sequences]`, or `[sequences, columns]`, of
            which column `num_accepted_tokens - 1` is read.
        pad_slot_id: A slot that marks padding, as negative ones do.
        state_scale: float32 `[slots, heads, dim]`, for an int16 state.
        disable_state_update: Leaves the pool as it is.
        intermediate_states_buffer: `[rows, tokens, heads, dim, dstate]`, for the state after each
            token.
        intermediate_state_indices: `[sequences]`, each sequence's row of that buffer. By default,
            the row is its slot.
        intermediate_state_scales: That buffer's scales, for an int16 state.
        rand_seed: One int64. Rounds a float16 or bfloat16 state stochastically.
        cache_steps: If positive, dense inputs without a token axis get one. It limits nothing.
        algorithm: "auto", "simple", "vertical" or "horizontal".
        dst_state_batch_indices: `[sequences]` for the last state, or `[sequences, tokens]` for
            each token's. By default, the last state replaces the first.
        backend: Accepted because FlashInfer's function takes it. It changes nothing.
        retrieve_parent_token: `[sequences, tokens]`, for a tree of drafts: the earlier token whose
            stored state each one goes on from.

    Returns:
        `out`, by default shaped as x with the axes that it was given. See docs/reference/ops.md.
    """
    if backend not in BACKENDS:
        raise ValueError(f"ebbtide: backend must be one of {BACKENDS}, got {backend!r}")
    if state_scale is not None and state_scale.ndim == 4:
        state_scale = state_scale.squeeze(3)

    def per_token(tensor: Tensor) -> Tensor:
        tensor = _with_axis(tensor, 1, 3)
        return _with_axis(tensor, 1, 4) if cache_steps > 0 and cu_seqlens is None else tensor

    x = per_token(x)
    if out is None:
        out = x.new_empty(x.shape)
    torch.ops.ebbtide.selective_state_update.default(
        *(per_token(out), _with_axis(state, 1, 4), x, per_token(dt), _with_axis(A, 0, 3)),
        *(per_token(B), per_token(C), None if D is None else _with_axis(D, 0, 2)),
        None if z is None else per_token(z),
        *(None if dt_bias is None else _with_axis(dt_bias, 0, 2), dt_softplus),
        *(state_batch_indices, dst_state_batch_indices, cu_seqlens, num_accepted_tokens),
        *(pad_slot_id, disable_state_update, state_scale, intermediate_states_buffer),
        *(intermediate_state_indices, intermediate_state_scales, retrieve_parent_token),
        *(rand_seed, philox_rounds, algorithm),
    )
    return out


def _with_axis(tensor: Tensor, axis: int, rank: int) -> Tensor:
    return tensor.unsqueeze(axis) if tensor.ndim == rank - 1 else tensor
