"""Follows a few sequences through a Mamba-2 layer in float64, writing the state at every token."""

import torch
from torch import Tensor

from ebbtide import selective_state_update
from ebbtide.checks import oracle
from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.cli.bench.deferred.check import Reference
from ebbtide.cli.bench.mamba_deferred import layers


class MambaReference(Reference[MambaCase]):
    weights = ("conv_weight", "conv_bias", "A", "D", "dt_bias")
    per_token = layers.PER_TOKEN

    def draw(self, case: MambaCase, device: str) -> Arguments:
        return layers.with_slot_per_token(case, device)

    def step(self, a: Arguments) -> Arguments:
        convolved, conv_state = _convolve(a)
        update = layers.update_arguments(a, convolved)
        update["num_accepted_tokens"] = a.get("num_accepted")
        return oracle.expected(selective_state_update, update) | {"conv_state": conv_state}


def _convolve(a: Arguments) -> tuple[Tensor, Tensor]:
    """The conv's result, and the pool of histories after it."""
    slots, width = a["slots"].view(len(a["slots"]), -1)[:, 0], a["conv_weight"].shape[1]
    accepted = a.get("num_accepted", torch.ones_like(slots))[:, None, None]
    kept = accepted - 1 + torch.arange(width - 1, device=slots.device)
    new = torch.cat([a[name].flatten(1) for name in ("x", "B", "C")], 1)
    history = a["conv_state"][slots].take_along_dim(kept, 2)
    inputs = torch.cat([history, new.unflatten(0, (len(slots), -1)).mT], 2)

    windows = inputs.double().unfold(2, width, 1)
    sums = (windows * a["conv_weight"][:, None]).sum(3) + a["conv_bias"][:, None]
    after = a["conv_state"].clone()
    after[slots] = inputs[..., 1:]
    return torch.nn.functional.silu(sums).mT.flatten(0, 1), after
