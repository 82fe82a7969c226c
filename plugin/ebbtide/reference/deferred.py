"""The deferred steps, with the arguments of their schemas."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ebbtide.reference import delta, log, planes, ssu
from ebbtide.reference.batch import NO_SLOT, Batch
from ebbtide.reference.conv import convolve_heads
from ebbtide.reference.rounding import Rounding


class _Step:
    """A step's sequences, and their checkpoints and logs."""

    def __init__(
        self,
        tokens: int,
        pool: Tensor,
        slots: Tensor | None,
        cu_seqlens: Tensor | None,
        num_accepted: Tensor | None,
        null_slot: int,
        conv_state: Tensor,
        conv_weight: Tensor,
        conv_scratch: Tensor | None,
        entries: log.Entries,
        cursors: Tensor,
        log_rows: Tensor | None,
    ) -> None:
        self._pool, self._entries, self._cursors = pool, entries, cursors
        self._rows, self._capacity = log.rows_of(cursors, log_rows), entries.keys.shape[2]
        if slots is None:
            slots = torch.arange(len(pool), device=pool.device)
        slots = slots.where(slots.new_tensor(self._rows) != log.NO_ROW, NO_SLOT)
        max_length = self._capacity
        if num_accepted is not None:  # In a verify, each further token needs a column of history.
            columns = conv_state.shape[2] - (conv_weight.shape[1] - 2)
            slots, max_length = slots[:, None].expand(-1, columns), min(max_length, columns)
        if conv_scratch is not None:
            max_length = min(max_length, conv_scratch.shape[2] - (conv_weight.shape[1] - 2))
        self.batch = Batch(tokens, pool, slots, cu_seqlens, num_accepted, null_slot, max_length)
        self._conv, self._conv_scratch = (conv_state, conv_weight), conv_scratch

    def convolve(self, inputs: list[Tensor], bias: Tensor | None) -> list[Tensor]:
        rows = self.batch.rows.new_tensor(self._rows)[self.batch.rows]
        scratch = None if self._conv_scratch is None else (self._conv_scratch, rows)
        return convolve_heads(self.batch, inputs, *self._conv, bias, scratch=scratch)

    def sequences(
        self, layer: int, rand_seed: Tensor | None = None
    ) -> Iterator[tuple[Tensor, log.Entries, Iterator[tuple[int, int]]]]:
        """Yields each sequence's state and log, and each token's index in the log and the batch.

        A log that has no room for the step is first written back to its checkpoint.
        """
        batch, rounding = self.batch, Rounding(rand_seed)
        sequences = (batch.rows, batch.start_slots, batch.starts, batch.lengths)
        for sequence, slot, start, length in zip(*(x.tolist() for x in sequences), strict=True):
            row = self._rows[sequence]
            entries = log.Entries(*(x[row] for x in self._entries))
            committed = log.committed_length(self._cursors, row, self._capacity)
            page = self._pool[slot]
            exponents = log.exponents_of(self._cursors, row, layer, self._pool)
            if exponents is not None and not exponents.any():
                planes.split(page, exponents, page.clone())
            current = entries.fold(planes.read(page, exponents, planes=1), committed)
            first = log.begin_step(self._cursors, row, layer, length, self._capacity)
            if first < committed and exponents is None:
                page.copy_(rounding(current, page.dtype))
            elif first < committed and exponents is not None:
                planes.split(page, exponents, entries.fold(planes.read(page, exponents), committed))
            yield current, entries, enumerate(range(start, start + length), first)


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
    conv_scratch: Tensor | None = None,
) -> None:
    logged = log.Entries(keys[layer], updates[layer], scales[layer], decays[layer])
    routing = (slots, cu_seqlens, num_accepted, null_slot)
    step = _Step(
        len(q), state, *routing, conv_state, conv_weight, conv_scratch, logged, cursors, log_rows
    )

    q, k, v, g, beta = delta.widen_and_ungroup(q, k, v, g, beta)
    q, k, v = step.convolve([q, k, v], conv_bias)
    decay, beta = delta.gates(g, beta, A_log, dt_bias, lower_bound, beta_scale)
    if l2_norm:
        q, k = delta.unit_length(q), delta.unit_length(k)
    group = v.shape[1] // k.shape[1]

    o = torch.zeros_like(v)
    for current, entries, tokens in step.sequences(layer):
        for entry, t in tokens:
            query, key = (x[t].repeat_interleave(group, 0)[:, None] for x in (q, k))
            current = current * decay[t, :, None]
            update = beta[t] * (v[t] - (current * key).sum(2))
            current = current + update[:, :, None] * key
            o[t] = scale * (current * query).sum(2)
            entries.write(entry, k[t], update, decay[t])
    step.batch.write(out, delta.gated_norm(o, z, norm_weight, norm_eps, sigmoid_gate, out_scale))


def deferred_mamba_step(
    out: Tensor,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    slots: Tensor | None,
    cu_seqlens: Tensor | None,
    num_accepted: Tensor | None,
    null_slot: int,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    rand_seed: Tensor | None,
    philox_rounds: int,
    arrivals: Tensor,
    keys: Tensor,
    updates: Tensor,
    scales: Tensor,
    decays: Tensor,
    cursors: Tensor,
    log_rows: Tensor | None,
    layer: int,
    conv_scratch: Tensor | None = None,
) -> None:
    logged = log.Entries(keys[layer], updates[layer], scales[layer], decays[layer])
    routing = (slots, cu_seqlens, num_accepted, null_slot)
    step = _Step(
        len(x), state, *routing, conv_state, conv_weight, conv_scratch, logged, cursors, log_rows
    )

    dtype = torch.promote_types(x.dtype, torch.float32)
    inputs = [values.to(dtype) for values in (x, B, C)]
    x, B, C = step.convolve(inputs, conv_bias)
    sizes = ssu.step_sizes(dt.to(dtype), dt_bias, dt_softplus)[:, :, None]
    decay = (A[:, None] * sizes).exp()

    y = torch.zeros_like(x)
    for current, entries, tokens in step.sequences(layer, rand_seed):
        for entry, t in tokens:
            current = ssu.advance(current, x[t], sizes[t], decay[t, :, None], B[t])
            y[t] = ssu.read_out(current, x[t], C[t], None if D is None else D[:, None])
            entries.write(entry, B[t], x[t], decay[t])
            entries.scales[:, entry] *= sizes[t, :, 0]
    step.batch.write(out, y)
