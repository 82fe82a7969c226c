"""A Mamba-2 layer as the engines run it: a conv, and then `selective_state_update`."""

from dataclasses import replace

import torch
from torch import Tensor

from ebbtide import selective_state_update
from ebbtide.bench.steps import with_one_slot
from ebbtide.checks import oracle
from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.reference.batch import Batch
from ebbtide.reference.conv import convolve_heads

PER_TOKEN = ("x", "B", "C", "dt")
POSITIONAL = ("state", "x", "dt", "A", "B", "C")  # Every library's update starts with these.


def with_slot_per_token(case: MambaCase, device: str) -> Arguments:
    """A layer for vLLM's stock verify. Its pool is drawn as if each token were a sequence."""
    if not case.slot_columns:
        return with_one_slot(case, device)
    sequences = len(case.lengths)
    a = with_one_slot(replace(case, lengths=case.lengths * case.slot_columns), device)
    return a | {
        **{name: a[name][: sum(case.lengths)] for name in (*PER_TOKEN, "out")},
        "slots": a["slots"].view(sequences, -1),
        "cu_seqlens": a["cu_seqlens"][: sequences + 1],
    }


def conv_input(a: Arguments) -> Tensor:
    """A view of x | B | C in the projection that holds them."""
    x = a["x"]
    return x.as_strided((len(x), len(a["conv_weight"])), (x.stride(0), 1))


def update_arguments(a: Arguments, convolved: Tensor) -> Arguments:
    """The arguments of `selective_state_update`, except `num_accepted_tokens`."""
    heads, dim, dstate = a["state"].shape[1:]
    x, grouped = convolved.tensor_split([heads * dim], 1)
    B, C = grouped.unflatten(1, (2, -1, dstate)).unbind(1)
    slots = a["slots"].view(len(a["slots"]), -1)
    return {
        **{"state": a["state"], "x": x.unflatten(1, (heads, dim)), "B": B, "C": C, "out": a["out"]},
        **{name: a[name][..., None].expand(*a[name].shape, dim) for name in ("dt", "D", "dt_bias")},
        "A": a["A"][:, None, None].expand(heads, dim, dstate),
        "dt_softplus": True,
        "state_batch_indices": slots,
        "dst_state_batch_indices": slots,
        "pad_slot_id": a["null_slot"],
        "cu_seqlens": a.get("cu_seqlens"),
    }


def exact_step(a: Arguments) -> Arguments:
    """The output and both pools after the conv and the update. It changes no argument."""
    inputs = [a[name].flatten(1).double() for name in ("x", "B", "C")]
    total, conv_state = len(a["x"]), a["conv_state"].clone()
    routing = (a["slots"], a.get("cu_seqlens"), a.get("num_accepted"), a["null_slot"])
    batch = Batch(total, conv_state, *routing, max_length=total)
    convolved = convolve_heads(batch, inputs, conv_state, a["conv_weight"], a["conv_bias"])
    update = update_arguments(a, torch.cat(convolved, 1))
    update["num_accepted_tokens"] = a.get("num_accepted")
    if a["slots"].ndim == 1 and (tokens := total // len(a["slots"])) > 1:  # It updates in place.
        starts = torch.arange(0, total + 1, tokens, device=conv_state.device)
        update |= {"cu_seqlens": starts, "dst_state_batch_indices": None}
    return oracle.expected(selective_state_update, update) | {"conv_state": conv_state}
