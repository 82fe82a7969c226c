"""A layer's arguments as vLLM's kernels take them. They start as those of the deferred step."""

from dataclasses import replace

from torch import Tensor

from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase

PER_TOKEN = ("x", "B", "C", "dt")


def with_slot_per_token(case: MambaCase, device: str) -> Arguments:
    """vLLM's stock verify. The pool is that of a case with a sequence for each of our tokens."""
    if not case.slot_columns:
        return with_one_slot(case, device)
    sequences = len(case.lengths)
    a = with_one_slot(replace(case, lengths=case.lengths * case.slot_columns), device)
    return a | {
        **{name: a[name][: sum(case.lengths)] for name in (*PER_TOKEN, "out")},
        "slots": a["slots"].view(sequences, -1),
        "cu_seqlens": a["cu_seqlens"][: sequences + 1],
    }


def with_one_slot(case: MambaCase, device: str) -> Arguments:
    ours = ("log", "log_rows", "arrivals", "num_accepted")
    return {name: value for name, value in case.deferred(device).items() if name not in ours}


def channels_of(a: Arguments) -> Tensor:
    """A view of x | B | C in the projection that holds them."""
    x = a["x"]
    return x.as_strided((len(x), len(a["conv_weight"])), (x.stride(0), 1))


def update_arguments(a: Arguments, convolved: Tensor) -> Arguments:
    """Those of `selective_state_update`, but for `num_accepted_tokens`."""
    heads, dim, dstate = a["state"].shape[1:]
    x, grouped = convolved.tensor_split([heads * dim], 1)
    B, C = grouped.unflatten(1, (2, -1, dstate)).unbind(1)
    slots = a["slots"].view(len(a["slots"]), -1)
    return {
        **{"state": a["state"], "x": x.unflatten(1, (heads, dim)), "B": B, "C": C, "out": a["out"]},
        **{
            name: a[name].unsqueeze(-1).expand(*a[name].shape, dim)
            for name in ("dt", "D", "dt_bias")
        },
        "A": a["A"][:, None, None].expand(heads, dim, dstate),
        "dt_softplus": True,
        "state_batch_indices": slots,
        "dst_state_batch_indices": slots,
        "pad_slot_id": a["null_slot"],
        "cu_seqlens": a.get("cu_seqlens"),
    }
