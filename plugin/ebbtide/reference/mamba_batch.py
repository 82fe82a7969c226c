"""`mamba_batch`, which splits a layer's projection and calls the step and prefill references."""

import math
from typing import cast

from torch import Tensor

from ebbtide.reference.deferred import deferred_mamba_step
from ebbtide.reference.mamba_prefill import prefill_mamba

_Log = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def mamba_batch(
    out: Tensor,
    projected: Tensor,
    state: Tensor,
    conv_state: Tensor,
    columns_first: bool,
    null_slot: int,
    groups: int,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    step_tokens: int,
    slots: Tensor | None,
    cu_seqlens: Tensor | None,
    num_accepted: Tensor | None,
    prompt_tokens: int,
    prompt_slots: Tensor | None,
    prompt_cu_seqlens: Tensor | None,
    has_initial_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
    checkpoint_slots: Tensor | None,
    keys: Tensor | None,
    updates: Tensor | None,
    scales: Tensor | None,
    decays: Tensor | None,
    cursors: Tensor | None,
    layer: int,
    log_rows: Tensor | None,
    arrivals: Tensor | None,
    rand_seed: Tensor | None,
    philox_rounds: int,
) -> None:
    _, heads, dim, dstate = state.shape
    widths = [heads * dim, groups * dstate, groups * dstate, heads]
    x, B, C, dt = projected[:, -sum(widths) :].split(widths, 1)
    x, out = (rows.unflatten(1, (heads, dim)) for rows in (x, out))
    B, C = (channels.unflatten(1, (groups, dstate)) for channels in (B, C))
    conv = conv_state.mT if columns_first else conv_state, conv_weight, conv_bias

    if slots is not None:
        at = slice(step_tokens)
        own = out[at], state, x[at], dt[at], A, B[at], C[at], D, dt_bias, True
        # The op's argument check has ensured that all of these are given.
        log = cast(_Log, (arrivals, keys, updates, scales, decays, cursors))
        step = *own, slots, cu_seqlens, num_accepted, null_slot, *conv, rand_seed, philox_rounds
        logged = *step, *log, cast(Tensor, log_rows)[: len(slots)], layer
        deferred_mamba_step(*logged)
    if prompt_slots is not None:
        at = slice(step_tokens, step_tokens + prompt_tokens)
        own = out[at], state, x[at], dt[at], A, B[at], C[at], D, dt_bias, True
        prompts = *own, -math.inf, math.inf, prompt_slots, prompt_cu_seqlens, null_slot
        prefill = *prompts, has_initial_state, checkpoint_offsets, checkpoint_slots, *conv
        prefill_mamba(*prefill)
