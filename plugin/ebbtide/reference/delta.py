"""The delta-rule ops, with the arguments of their schemas.

They compute in float32, or in float64 when q is float64, and on any device.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ebbtide.reference.batch import NO_SLOT, Batch, Keep, Prompts
from ebbtide.reference.conv import convolve_heads

L2_EPSILON = 1e-6
MAX_STEP_TOKENS = 16
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def recurrent_delta_rule(
    out: Tensor,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    slots: Tensor | None,
    cu_seqlens: Tensor | None,
    num_accepted: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    beta_scale: float,
    scale: float,
    l2_norm: bool,
    null_slot: int,
    update_state: bool,
    scratch: Tensor | None,
    scratch_rows: Tensor | None,
    scratch_updates: Tensor | None = None,
    scratch_keys: Tensor | None = None,
    scratch_log_decays: Tensor | None = None,
) -> None:
    extents = scratch_updates if scratch is None else scratch
    max_length = len(q) if extents is None else extents.shape[1]
    if update_state and slots is not None and slots.ndim == 2:
        max_length = slots.shape[1]
    batch = Batch(len(q), state, slots, cu_seqlens, num_accepted, null_slot, max_length)

    def store(target: Tensor | None, t: int, active: Tensor, values: Tensor) -> None:
        if target is not None:
            rows = (batch.rows if scratch_rows is None else scratch_rows[batch.rows].long())[active]
            inside = (rows >= 0) & (rows < len(target))
            target[rows[inside], t] = values[inside].to(target.dtype)

    def keep(t: int, active: Tensor, states: Tensor) -> None:
        if update_state:
            _store_in_pool(state, batch, t, active, states)
        store(scratch, t, active, states)

    def keep_terms(t: int, active: Tensor, updates: Tensor, keys: Tensor) -> None:
        store(scratch_updates, t, active, updates)
        store(scratch_keys, t, active, keys)
        log_decays = log_decay_of(g[batch.starts[active] + t], A_log, dt_bias, lower_bound)
        store(scratch_log_decays, t, active, log_decays[..., 0])

    q, k, v, g, beta = widen_and_ungroup(q, k, v, g, beta)
    decay, beta = gates(g, beta, A_log, dt_bias, lower_bound, beta_scale)
    terms = None if scratch_updates is None else keep_terms
    batch.write(out, _recur(batch, state, q, k, v, decay, beta, scale, l2_norm, keep, terms))


def prefill_delta_rule(
    out: Tensor,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    slots: Tensor | None,
    cu_seqlens: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    beta_scale: float,
    scale: float,
    l2_norm: bool,
    null_slot: int,
    has_initial_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
    checkpoint_slots: Tensor | None,
    algorithm: str,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    sigmoid_gate: bool = False,
    out_scale: Tensor | None = None,
    conv_state: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
) -> None:
    batch = Batch(len(q), state, slots, cu_seqlens, None, null_slot, len(q))
    prompts = Prompts(batch, has_initial_state, checkpoint_offsets, checkpoint_slots, null_slot)
    state[prompts.new_slots] = 0

    def keep(t: int, active: Tensor, states: Tensor) -> None:
        prompts.keep_checkpoints(state, t, active, states)
        _store_in_pool(state, batch, t, active, states)

    q, k, v, g, beta = widen_and_ungroup(q, k, v, g, beta)
    if conv_state is not None and conv_weight is not None:
        histories = conv_state[:, :, : conv_weight.shape[1] - 1]
        histories[prompts.new_slots] = 0
        keep_history = partial(prompts.keep_checkpoints, histories)
        q, k, v = convolve_heads(batch, [q, k, v], histories, conv_weight, conv_bias, keep_history)
    decay, beta = gates(g, beta, A_log, dt_bias, lower_bound, beta_scale)
    o = _recur(batch, state, q, k, v, decay, beta, scale, l2_norm, keep)
    if z is not None and norm_weight is not None:
        o = gated_norm(o, z, norm_weight, norm_eps, sigmoid_gate, out_scale)
    batch.write(out, o)


def fused_delta_step(
    out: Tensor,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    slots: Tensor | None,
    cu_seqlens: Tensor | None,
    num_accepted: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    beta_scale: float,
    scale: float,
    l2_norm: bool,
    null_slot: int,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    z: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    sigmoid_gate: bool,
    out_scale: Tensor | None,
) -> None:
    max_length = MAX_STEP_TOKENS
    if slots is not None and slots.ndim == 2:
        max_length = min(max_length, slots.shape[1])
    batch = Batch(len(q), state, slots, cu_seqlens, num_accepted, null_slot, max_length, True)

    q, k, v, g, beta = widen_and_ungroup(q, k, v, g, beta)
    q, k, v = convolve_heads(batch, [q, k, v], conv_state, conv_weight, conv_bias)

    def keep(t: int, active: Tensor, states: Tensor) -> None:
        _store_in_pool(state, batch, t, active, states)

    decay, beta = gates(g, beta, A_log, dt_bias, lower_bound, beta_scale)
    o = _recur(batch, state, q, k, v, decay, beta, scale, l2_norm, keep)
    batch.write(out, gated_norm(o, z, norm_weight, norm_eps, sigmoid_gate, out_scale))


def gated_norm(
    o: Tensor, z: Tensor, weight: Tensor, eps: float, sigmoid_gate: bool, out_scale: Tensor | None
) -> Tensor:
    z = z.reshape(o.shape).to(o.dtype)
    wide = o.double()  # The squares of fp32 values can't overflow in float64.
    o = (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(o.dtype) * weight
    o = o * (z.sigmoid() if sigmoid_gate else F.silu(z))
    return o if out_scale is None else (o / out_scale.reshape(())).clamp(-FP8_MAX, FP8_MAX)


def unit_length(x: Tensor) -> Tensor:
    """The L2 norm of q and k. Overflow gives NaN, since zeros would pass for a result."""
    squares = x.square().sum(-1, keepdim=True)
    return x * (squares + L2_EPSILON).rsqrt().where(squares.isfinite(), torch.nan)


def for_value_heads(q: Tensor, k: Tensor, heads: int, scale: float, l2_norm: bool) -> list[Tensor]:
    """Normalises q and k, scales q, and repeats both so that each value head has its own."""
    if l2_norm:
        q, k = unit_length(q), unit_length(k)
    return [x.repeat_interleave(heads // x.shape[1], 1) for x in (q * scale, k)]


def widen_and_ungroup(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    """Casts to at least fp32, and flattens value heads that are grouped by key head."""
    if v.ndim == 4:
        v, g, beta = (x.flatten(1, 2) for x in (v, g, beta))
    dtype = torch.promote_types(q.dtype, torch.float32)
    return [x.to(dtype) for x in (q, k, v, g, beta)]


def gates(
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    beta_scale: float,
) -> tuple[Tensor, Tensor]:
    """Decay as `[tokens, heads, 1 or K]`, and beta as `[tokens, heads, 1]`."""
    decay = log_decay_of(g, A_log, dt_bias, lower_bound).exp()
    return decay, (beta if A_log is None else beta.sigmoid())[..., None] * beta_scale


def log_decay_of(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
) -> Tensor:
    """The log decay as `[tokens, heads, 1 or K]`. With `A_log`, g is the raw gate."""
    if dt_bias is not None:
        g = g + dt_bias
    if g.ndim == 2:
        g = g[..., None]
    if A_log is None:
        return g
    rate = A_log.to(g.dtype).exp()[:, None]
    return -rate * F.softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()


def _recur(
    batch: Batch,
    pool: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    scale: float,
    l2_norm: bool,
    keep: Keep,
    keep_terms: Callable[[int, Tensor, Tensor, Tensor], None] | None = None,
) -> Tensor:
    q, k = for_value_heads(q, k, v.shape[1], scale, l2_norm)
    out = v.new_zeros(v.shape)
    states, lengths = pool[batch.start_slots].to(v.dtype), batch.lengths
    for t, active, tokens in batch.steps():
        if len(active) < len(states):
            states, lengths = states[lengths > t], lengths[lengths > t]
        key = k[tokens][:, :, None, :]
        states *= decay[tokens][:, :, None, :]
        update = beta[tokens] * (v[tokens] - (key @ states.mT)[:, :, 0])
        states.addcmul_(update[..., None], key)
        out[tokens] = (q[tokens][:, :, None, :] @ states.mT)[:, :, 0]
        keep(t, active, states)
        if keep_terms:
            keep_terms(t, active, update, k[tokens])
    return out


def _store_in_pool(pool: Tensor, batch: Batch, t: int, active: Tensor, states: Tensor) -> None:
    if batch.slot_per_token:
        slots = batch.table[active, t]
    else:
        slots = batch.start_slots[active].where(batch.lengths[active] == t + 1, NO_SLOT)
    stored = slots != NO_SLOT
    pool[slots[stored]] = (states if stored.all() else states[stored]).to(pool.dtype)
