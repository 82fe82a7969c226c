"""The deferred delta-rule step, with the arguments of its schema."""

import torch
from torch import Tensor

from ebbtide.reference import delta, log
from ebbtide.reference.batch import NO_SLOT, Batch


def deferred_delta_step(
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
    keys: Tensor,
    updates: Tensor,
    scales: Tensor,
    decays: Tensor,
    cursors: Tensor,
    log_rows: Tensor | None,
    layer: int,
) -> None:
    rows, capacity = log.rows_of(cursors, log_rows), keys.shape[3]
    if slots is None:
        slots = torch.arange(len(state), device=state.device)
    slots = slots.where(slots.new_tensor(rows) != log.NO_ROW, NO_SLOT)
    max_length = capacity
    if num_accepted is not None:  # the conv keeps verify's history
        columns = conv_state.shape[2] - (conv_weight.shape[1] - 2)
        slots, max_length = slots[:, None].expand(-1, columns), min(capacity, columns)
    batch = Batch(len(q), state, slots, cu_seqlens, num_accepted, null_slot, max_length)

    q, k, v, g, beta = delta.widen_and_ungroup(q, k, v, g, beta)
    q, k, v = delta.convolve_heads(batch, [q, k, v], conv_state, conv_weight, conv_bias)
    decay, beta = delta.gates(g, beta, A_log, dt_bias, lower_bound, beta_scale)
    if l2_norm:
        q, k = delta.unit_length(q), delta.unit_length(k)
    group = v.shape[1] // k.shape[1]

    o = torch.zeros_like(v)
    sequences = (batch.rows, batch.start_slots, batch.starts, batch.lengths)
    for sequence, slot, start, length in zip(*(x.tolist() for x in sequences), strict=True):
        row = rows[sequence]
        entries = log.Entries(*(x[layer, row] for x in (keys, updates, scales, decays)))
        committed = log.committed_length(cursors, row, capacity)
        current = entries.fold(state[slot], committed)
        first = log.begin_step(cursors, row, length, capacity)
        if first < committed:
            state[slot] = current
        for entry, t in enumerate(range(start, start + length), first):
            query, key = (x[t].repeat_interleave(group, 0)[:, None] for x in (q, k))
            current = current * decay[t, :, None]
            update = beta[t] * (v[t] - (current * key).sum(2))
            current = current + update[:, :, None] * key
            o[t] = scale * (current * query).sum(2)
            entries.write(entry, k[t], update, decay[t])
    batch.write(out, delta.gated_norm(o, z, norm_weight, norm_eps, sigmoid_gate, out_scale))
