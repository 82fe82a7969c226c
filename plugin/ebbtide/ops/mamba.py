"""A Mamba-2 layer's prefill, and its step on a checkpoint and a log."""

import math

import torch
from torch import Tensor

from ebbtide.ops.library import register_reference
from ebbtide.ops.log import StateLog
from ebbtide.reference import deferred, mamba_prefill

HEAD_DIMS = range(16, 128 + 1, 16)
STATE_SIZES = range(16, 256 + 1, 16)
PREFILL_ROWS = 16  # The prefill takes any head size that is a multiple of this.

register_reference("deferred_mamba_step", deferred.deferred_mamba_step)
register_reference("prefill_mamba", mamba_prefill.prefill_mamba)


def deferred_mamba_step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    *,
    log: StateLog,
    layer: int = 0,
    log_rows: Tensor | None = None,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = True,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted: Tensor | None = None,
    null_slot: int = -1,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
    arrivals: Tensor | None = None,
    conv_scratch: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A causal conv and SiLU of x, B and C, then `selective_state_update`, with rare state writes.

    The log, the conv and the sequences work as in `deferred_delta_step`. The log's key heads are
    the groups, its key size is dstate, and its value size is dim.

    Args:
        x: `[tokens, heads, dim]`.
        dt: `[tokens, heads]`.
        A, D, dt_bias: `[heads]`.
        B, C: `[tokens, groups, dstate]`.
        state: The pool of checkpoints, `[pool_slots, heads, dim, dstate]`.
        conv_state: `[pool_slots, channels, columns]`, with channels ordered x, B, C.
        rand_seed: One int64. Rounds a 16-bit checkpoint stochastically.
        arrivals: int32 zeros, at least one for each sequence and group: counters by which the
            kernel's CTAs cooperate. It leaves them as zeros, so steps on one stream can share them.
            By default, each call allocates and zeroes its own.

    Returns:
        `out`, shaped as x.
    """
    if out is None:
        out = x.new_empty(x.shape)
    if arrivals is None:
        sequences = (state if slots is None else slots).shape[:1].numel()
        arrivals = state.new_zeros(sequences * B.shape[1:2].numel(), dtype=torch.int32)
    torch.ops.ebbtide.deferred_mamba_step.default(
        *(out, state, x, dt, A, B, C, D, dt_bias, dt_softplus, slots, cu_seqlens, num_accepted),
        *(null_slot, conv_state, conv_weight, conv_bias, rand_seed, philox_rounds, arrivals),
        *(*log, log_rows, layer, conv_scratch),
    )
    return out


def prefill_mamba(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    null_slot: int = -1,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = True,
    dt_limit: tuple[float, float] = (-math.inf, math.inf),
    conv_state: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Mamba-2's recurrence over prompts, chunked on tensor cores, from the pool and back into it.

    Sequences and checkpoints work as in `prefill_delta_rule`, and the shapes are those of
    `deferred_mamba_step`.

    Args:
        x, B, C: bfloat16 or float16.
        D: `[heads]` or `[heads, dim]`.
        dt_limit: The least and the most that a step can be, after its bias and softplus.
        conv_state: With `conv_weight`, adds the conv and SiLU of x, B and C, and its `conv_bias`.
        out: Its rows must be contiguous, and aligned to 16 bytes.

    Returns:
        `out`, shaped as x.
    """
    if out is None:
        out = x.new_empty(x.shape)
    torch.ops.ebbtide.prefill_mamba.default(
        *(out, state, x, dt, A, B, C, D, dt_bias, dt_softplus, *dt_limit, slots, cu_seqlens),
        *(null_slot, has_initial_state, checkpoint_offsets, checkpoint_slots),
        *(conv_state, conv_weight, conv_bias),
    )
    return out
