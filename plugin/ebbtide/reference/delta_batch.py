"""`delta_batch`, which splits a layer's projections and calls the step and prefill references."""

import math
from typing import cast

from torch import Tensor

from ebbtide.reference import deferred, delta

_Log = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def delta_batch(
    out: Tensor,
    qkv: Tensor,
    gates: Tensor,
    beta: Tensor | None,
    z: Tensor | None,
    interleaved: bool,
    state: Tensor,
    conv_state: Tensor,
    columns_first: bool,
    null_slot: int,
    key_heads: int,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    beta_scale: float,
    norm_weight: Tensor,
    norm_eps: float,
    sigmoid_gate: bool,
    out_scale: Tensor | None,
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
    algorithm: str,
    keys: Tensor | None,
    updates: Tensor | None,
    scales: Tensor | None,
    decays: Tensor | None,
    cursors: Tensor | None,
    log_rows: Tensor | None,
    layer: int,
) -> None:
    _, value_heads, value_dim, key_dim = state.shape
    packs = key_heads if interleaved else 1
    keyed, valued = (key_heads, key_dim), (value_heads, value_dim)
    if z is None:
        q, k, v, z = _parts(qkv, packs, keyed, keyed, valued, valued)
    else:
        q, k, v = _parts(qkv, packs, keyed, keyed, valued)
    if beta is None:
        beta, gates = _parts(gates, packs, (value_heads,), (value_heads,))

    conv = conv_state.mT if columns_first else conv_state, conv_weight[:, 0], conv_bias
    rule = A_log, dt_bias, lower_bound, beta_scale, key_dim**-0.5, True, null_slot
    norm = norm_weight, norm_eps, sigmoid_gate, out_scale
    if slots is not None:
        at = slice(step_tokens)
        rows = out[at], state, q[at], k[at], v[at], gates[at], beta[at]
        step = *rows, slots, cu_seqlens, num_accepted, *rule, *conv, z[at], *norm
        if keys is None:
            delta.fused_delta_step(*step)
        else:
            # The op's argument check has ensured that all of the log's tensors are given.
            log = cast(_Log, (keys, updates, scales, decays, cursors))
            logged = *step, *log, cast(Tensor, log_rows)[: len(slots)], layer
            deferred.deferred_delta_step(*logged)
    if prompt_slots is not None:
        at = slice(step_tokens, step_tokens + prompt_tokens)
        rows = out[at], state, q[at], k[at], v[at], gates[at], beta[at]
        routing = has_initial_state, checkpoint_offsets, checkpoint_slots, algorithm
        prefill = *rows, prompt_slots, prompt_cu_seqlens, *rule, *routing, z[at], *norm, *conv
        delta.prefill_delta_rule(*prefill)


def _parts(rows: Tensor, packs: int, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Splits rows into tensors of these shapes. A row is `packs` groups, each with every part."""
    widths = [math.prod(shape) // packs for shape in shapes]
    parts = rows.unflatten(1, (packs, -1)).split_with_sizes(widths, 2)
    return [part.reshape(len(rows), *shape) for part, shape in zip(parts, shapes, strict=True)]
