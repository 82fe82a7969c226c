"""A Mamba-2 layer's step on a checkpoint and a log."""

import torch
from torch import Tensor

from ebbtide.ops.library import register_reference
from ebbtide.ops.log import StateLog
from ebbtide.reference import deferred

HEAD_DIMS = range(16, 128 + 1, 16)
STATE_SIZES = range(16, 256 + 1, 16)

register_reference("deferred_mamba_step", deferred.deferred_mamba_step)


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
