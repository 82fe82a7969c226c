"""selective_state_update, with the arguments of its schema.

It computes in float32, or in float64 when x is float64, and on any device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ebbtide.reference.rounding import Rounding, quantise


class _Place(NamedTuple):
    """A pool of states, or one state in it, with the scales that an int16 state has."""

    states: Tensor
    scales: Tensor | None

    def at(self, index: int) -> "_Place":
        return _Place(self.states[index], None if self.scales is None else self.scales[index])

    def find(self, index: int, pad: int = -1) -> "_Place | None":
        return self.at(index) if 0 <= index < len(self.states) and index != pad else None

    def load(self, dtype: torch.dtype) -> Tensor:
        return self.states.to(dtype) * (1 if self.scales is None else self.scales[..., None])

    def store(self, values: Tensor, rounding: Rounding) -> None:
        if self.scales is None:
            self.states[:] = rounding(values, self.states.dtype)
        else:
            self.states[:], self.scales[:] = quantise(values)


def step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return F.softplus(dt) if softplus else dt


def advance(state: Tensor, x: Tensor, step: Tensor, decay: Tensor, B: Tensor) -> Tensor:
    """The state after one token."""
    return state * decay + (step * x)[:, :, None] * _by_head(B, len(x))


def read_out(state: Tensor, x: Tensor, C: Tensor, D: Tensor | None) -> Tensor:
    return (state * _by_head(C, len(x))).sum(2) + (0 if D is None else D * x)


def _by_head(vectors: Tensor, heads: int) -> Tensor:
    return vectors.repeat_interleave(heads // len(vectors), 0)[:, None]


def selective_state_update(
    out: Tensor,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    state_batch_indices: Tensor | None,
    dst_state_batch_indices: Tensor | None,
    cu_seqlens: Tensor | None,
    num_accepted_tokens: Tensor | None,
    pad_slot_id: int,
    disable_state_update: bool,
    state_scale: Tensor | None,
    intermediate_states_buffer: Tensor | None,
    intermediate_state_indices: Tensor | None,
    intermediate_state_scales: Tensor | None,
    retrieve_parent_token: Tensor | None,
    rand_seed: Tensor | None,
    philox_rounds: int,
    algorithm: str,
) -> None:
    dtype = torch.promote_types(x.dtype, torch.float32)
    x, B, C = (values.to(dtype) for values in (x, B, C))
    steps, rounding = step_sizes(dt.to(dtype), dt_bias, dt_softplus), Rounding(rand_seed)
    A = A[:, :, :1] if A.stride(2) == 0 else A
    pool, buffer = _Place(state, state_scale), intermediate_states_buffer
    tables = (dst_state_batch_indices, buffer, retrieve_parent_token)
    limits = [table.shape[1] for table in tables if table is not None and table.ndim > 1]

    for n, tokens in enumerate(_token_indices(x, cu_seqlens)):
        if any(len(tokens) > limit for limit in limits):
            for token in tokens:
                out[token] = torch.nan
            continue
        slot = _source_slot(n, state_batch_indices, num_accepted_tokens)
        source = pool.find(slot, -1 if state_batch_indices is None else pad_slot_id)

        # Each token's place in the pool, and in the buffer.
        pooled: list[_Place | None] = [None] * len(tokens)
        snapshots = pooled.copy()
        if source and tokens and not disable_state_update:
            if dst_state_batch_indices is None:
                pooled[-1] = source
            else:
                slots = dst_state_batch_indices[n].reshape(-1)[: len(tokens)].tolist()
                pooled[-len(slots) :] = [pool.find(slot, pad_slot_id) for slot in slots]
        if source and buffer is not None:
            row = slot if intermediate_state_indices is None else int(intermediate_state_indices[n])
            if places := _Place(buffer, intermediate_state_scales).find(row):
                snapshots = [places.at(t) for t in range(len(tokens))]

        current = source.load(dtype) if source else x.new_zeros(state.shape[1:])
        for t, token in enumerate(tokens):
            parent = -1 if retrieve_parent_token is None else int(retrieve_parent_token[n, t])
            if 0 <= parent < t and (stored := (pooled if buffer is None else snapshots)[parent]):
                current = stored.load(dtype)
            decay = (A * steps[token][:, :, None]).exp()
            current = advance(current, x[token], steps[token], decay, B[token])
            y = read_out(current, x[token], C[token], D)
            out[token] = y if z is None else y * F.silu(z[token].to(dtype))
            for place in filter(None, (snapshots[t], pooled[t])):
                place.store(current, rounding)


def _token_indices(x: Tensor, cu_seqlens: Tensor | None) -> list[list[tuple[int, ...]]]:
    """For each sequence, where its tokens are in x."""
    if cu_seqlens is not None:
        bounds = cu_seqlens.clamp(0, len(x)).tolist()
        return [[(t,) for t in range(*bounds[n : n + 2])] for n in range(len(bounds) - 1)]
    if x.ndim == 3:
        return [[(n,)] for n in range(len(x))]
    return [[(n, t) for t in range(x.shape[1])] for n in range(len(x))]


def _source_slot(n: int, slots: Tensor | None, num_accepted: Tensor | None) -> int:
    if slots is None:
        return n
    row = slots[n].reshape(-1)
    return int(row[0 if num_accepted is None else int(num_accepted[n].clamp(1, len(row))) - 1])
