"""The causal convolution of a step's inputs, and the update of its history."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ebbtide.reference.batch import Batch, Keep

Scratch = tuple[Tensor, Tensor]  # a buffer for the new history, and each sequence's row of it


def convolve_heads(
    batch: Batch,
    inputs: list[Tensor],
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    keep: Keep | None = None,
    scratch: Scratch | None = None,
) -> list[Tensor]:
    flat = [x.flatten(1) for x in inputs]
    convolved = _convolve(batch, torch.cat(flat, 1), conv_state, weight, bias, keep, scratch)
    parts = convolved.split([x.shape[1] for x in flat], 1)
    return [part.reshape(x.shape) for part, x in zip(parts, inputs, strict=True)]


def _convolve(
    batch: Batch,
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    keep: Keep | None,
    scratch: Scratch | None,
) -> Tensor:
    history, slots = weight.shape[1] - 1, batch.table[:, 0]
    columns = batch.start_columns[:, None] + torch.arange(history, device=x.device)
    window = conv_state.mT[slots[:, None], columns].to(x.dtype)  # [sequences, history, channels]

    pool, rows = scratch or (conv_state, slots)

    out = torch.zeros_like(x)
    for t, active, tokens in batch.steps():
        inputs = torch.cat([window[active], x[tokens, None]], 1)
        out[tokens] = F.silu((inputs * weight.T).sum(1) + (0 if bias is None else bias))
        window[active] = inputs[:, 1:]
        if keep:
            keep(t, active, inputs[:, 1:].mT)
        # Any token of a verify may be the last accepted, so token t's history starts at column t.
        first = t if batch.slot_per_token or scratch else 0
        pool.mT[rows[active], first : first + history] = inputs[:, 1:].to(pool.dtype)
    return out
