"""prefill_mamba, token by token, with the arguments of its schema.

It computes in float32, or in float64 when x is float64, and on any device.
"""

from functools import partial

import torch
from torch import Tensor

from ebbtide.reference import ssu
from ebbtide.reference.batch import Batch, Prompts
from ebbtide.reference.conv import convolve_heads


def prefill_mamba(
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
    least_dt: float,
    most_dt: float,
    slots: Tensor | None,
    cu_seqlens: Tensor | None,
    null_slot: int,
    has_initial_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
    checkpoint_slots: Tensor | None,
    conv_state: Tensor | None,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
) -> None:
    batch = Batch(len(x), state, slots, cu_seqlens, None, null_slot, len(x))
    prompts = Prompts(batch, has_initial_state, checkpoint_offsets, checkpoint_slots, null_slot)
    dtype = torch.promote_types(x.dtype, torch.float32)
    x, B, C = (values.to(dtype) for values in (x, B, C))
    if conv_state is not None and conv_weight is not None:
        histories = conv_state[:, :, : conv_weight.shape[1] - 1]
        histories[prompts.new_slots] = 0
        keep = partial(prompts.keep_checkpoints, histories)
        x, B, C = convolve_heads(batch, [x, B, C], histories, conv_weight, conv_bias, keep)
    sizes = ssu.step_sizes(dt.to(dtype), dt_bias, dt_softplus).clamp(least_dt, most_dt)[:, :, None]
    decay = (A[:, None] * sizes).exp()[..., None]
    skip = None if D is None else D.reshape(len(D), -1)

    state[prompts.new_slots] = 0
    states, y = state[batch.start_slots].to(dtype), torch.zeros_like(x)
    for t, active, tokens in batch.steps():
        for n, token in zip(active.tolist(), tokens.tolist(), strict=True):
            states[n] = ssu.advance(states[n], x[token], sizes[token], decay[token], B[token])
            y[token] = ssu.read_out(states[n], x[token], C[token], skip)
        prompts.keep_checkpoints(state, t, active, states[active])
    state[batch.start_slots] = states.to(state.dtype)
    batch.write(out, y)
