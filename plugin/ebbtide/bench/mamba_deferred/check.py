"""Follows a few sequences through a Mamba-2 layer in float64, writing the state at every token."""

import torch
from torch import Tensor

from ebbtide import selective_state_update
from ebbtide.bench.deferred.check import Reference
from ebbtide.bench.mamba_deferred import layers
from ebbtide.checks import oracle
from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.reference.batch import Batch
from ebbtide.reference.conv import convolve_heads


class MambaReference(Reference[MambaCase]):
    weights = ("conv_weight", "conv_bias", "A", "D", "dt_bias")
    per_token = layers.PER_TOKEN

    def draw(self, case: MambaCase, device: str) -> Arguments:
        return layers.with_slot_per_token(case, device)

    def step(self, a: Arguments) -> Arguments:
        return exact_step(a)


def exact_step(a: Arguments) -> Arguments:
    """The output and both pools after the conv and the update. Changes no argument."""
    convolved, conv_state = _convolve(a)
    update = layers.update_arguments(a, convolved)
    update["num_accepted_tokens"] = a.get("num_accepted")
    if a["slots"].ndim == 1 and (tokens := len(convolved) // len(a["slots"])) > 1:  # in place
        starts = torch.arange(0, len(convolved) + 1, tokens, device=convolved.device)
        update |= {"cu_seqlens": starts, "dst_state_batch_indices": None}
    return oracle.expected(selective_state_update, update) | {"conv_state": conv_state}


def _convolve(a: Arguments) -> tuple[Tensor, Tensor]:
    """The conv's result, and the pool of histories after it."""
    inputs = [a[name].flatten(1).double() for name in ("x", "B", "C")]
    tokens, after = len(a["x"]), a["conv_state"].clone()
    routing = (a["slots"], a.get("cu_seqlens"), a.get("num_accepted"), a["null_slot"])
    batch = Batch(tokens, after, *routing, max_length=tokens)
    convolved = convolve_heads(batch, inputs, after, a["conv_weight"], a["conv_bias"])
    return torch.cat(convolved, 1), after
