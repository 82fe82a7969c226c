"""Bad arguments raise an error that names them, and nothing is written."""

import pytest
import torch
from op_checks import OPS, assert_same_bytes, changed, draw, misaligned, snapshot

from ebbtide.checks.delta_cases import DeltaCase

VERIFY = DeltaCase(lengths=(2, 2), slot_columns=2)


def in_log(name, change):
    return changed("log", lambda log: log._replace(**{name: change(getattr(log, name))}))


def scratch(a, rows=2, tokens=2):
    return a["state"].new_zeros(rows, tokens, *a["state"].shape[1:])


COMMON = {
    "q must have shape": changed("q", lambda x: x[0]),
    "q must be float32, bfloat16 or float16": changed("q", torch.Tensor.double),
    "k must be of q's dtype": changed("k", torch.Tensor.float),
    r"k must have shape \[4, 2, 128\], got \[3, 2, 128\]": changed("k", lambda x: x[:3]),
    "head size of v must be 16, 32, .* or 256, got 96": changed("v", lambda x: x[..., :96]),
    "v's 3 heads must be a positive multiple of q's 2": changed("v", lambda x: x[:, :3]),
    "g must have shape": changed("g", lambda x: x[:, :2]),
    "beta must have shape": changed("beta", lambda x: x[..., None]),
    "state must have shape": changed("state", lambda x: x[:, :2]),
    "state must be contiguous in its last two": changed("state", lambda x: x.mT),
    "state must have its address and strides aligned": changed("state", misaligned),
    "state is written to": changed(
        "state", lambda x: x.as_strided(x.shape, (128, *x.stride()[1:]))
    ),
    "out can't be q or k": lambda a: {"out": a["q"]},
    "out is written to": changed("out", lambda x: x[:1].expand(x.shape)),
    "out must be of q's dtype": changed("out", torch.Tensor.float),
    "out must have shape": changed("out", lambda x: x[:3]),
    "slots must be int32": changed("slots", torch.Tensor.long),
    "slots must have shape": changed("slots", lambda x: x[:1]),
    "cu_seqlens must be int32": changed("cu_seqlens", torch.Tensor.long),
    "cu_seqlens must have one more entry": changed("cu_seqlens", lambda x: x[:0]),
    "num_accepted must have shape": changed("num_accepted", lambda x: x[:1]),
    "without slots, state must have 2 rows": lambda a: {"slots": None},
    "4 tokens must divide evenly among the [35] ": lambda a: dict.fromkeys(
        ["slots", "cu_seqlens", "num_accepted"]
    ),
    "A_log must have shape": changed("A_log", lambda x: x[:2]),
    "dt_bias must have shape": changed("dt_bias", lambda x: x[:2]),
    "dt_bias needs A_log": lambda a: {"A_log": None},
    "lower_bound must be negative": lambda a: {"lower_bound": 5.0},
}
SLOT_TABLE = {
    "slots must have at least one column": changed("slots", lambda x: x[:, :0]),
    "num_accepted needs slots": changed("slots", lambda x: x[:, 0]),
    "slots allows 1 tokens a sequence": lambda a: {"slots": a["slots"][:, :1], "cu_seqlens": None},
}
CONV_AND_NORM = {
    "conv_state must have shape": changed("conv_state", lambda x: x[:2]),
    "conv_weight must have 2 to 4 taps": changed("conv_weight", lambda x: x.repeat(1, 2)),
    "conv_bias must have shape": lambda a: {"conv_bias": a["norm_weight"]},
    "z must have shape": changed("z", lambda x: x.flatten(1)),
    "norm_weight must have shape": changed("norm_weight", lambda x: x[:64]),
    "norm_eps must be positive": lambda a: {"norm_eps": 0.0},
    "gate must be 'silu' or 'sigmoid'": lambda a: {"gate": "relu"},
    "out must be float8_e4m3fn": lambda a: {"out_scale": a["A_log"][:1]},
    "out_scale must have one element": lambda a: {"out_scale": a["A_log"]},
}
OWN = {
    "recurrent": {
        **SLOT_TABLE,
        "pass update_state=False": lambda a: {"scratch": scratch(a)},
        "scratch must have shape": lambda a: {"scratch": scratch(a, 1), "update_state": False},
        "scratch_rows needs scratch": lambda a: {"scratch_rows": a["num_accepted"]},
    },
    "step": {
        **SLOT_TABLE,
        **CONV_AND_NORM,
        "conv_state needs 4 columns, got 3": changed("conv_state", lambda x: x[..., :3]),
    },
    "deferred": {
        **CONV_AND_NORM,
        r"slots must have shape \[2\], got \[2, 1\]": changed("slots", lambda x: x[:, None]),
        "conv_state allows 1 tokens a sequence, got 2": lambda a: {
            "conv_state": a["conv_state"][..., :3],
            "cu_seqlens": None,
        },
        "layer must be one of the log's 1, got 1": lambda a: {"layer": 1},
        "log_rows must be int32": changed("log_rows", torch.Tensor.long),
        "log_rows must have shape": changed("log_rows", lambda x: x[:1]),
        "without log_rows, log must have 2 rows": lambda a: {"log_rows": None},
        "log.keys must be float16": in_log("keys", torch.Tensor.bfloat16),
        "log.keys must have shape": in_log("keys", lambda x: x[:, :2]),
        "log must hold 1 to 16 entries, got 32": in_log("keys", lambda x: x.repeat(1, 1, 1, 2, 1)),
        "log.updates must be contiguous and aligned": in_log("updates", misaligned),
        "log.scales must have shape": in_log("scales", lambda x: x[..., :8]),
        "log.decays must have shape": in_log("decays", lambda x: x.repeat(1, 1, 1, 1, 128)),
        "log.cursors must be int32": in_log("cursors", torch.Tensor.long),
    },
}


@pytest.mark.parametrize(
    ("kind", "message"), [(kind, message) for kind in OPS for message in COMMON | OWN[kind]]
)
def test_bad_argument(kind, message, device):
    op, arguments = draw(kind, VERIFY, device)
    arguments |= (COMMON | OWN[kind])[message](arguments)
    before = snapshot(arguments)
    with pytest.raises((RuntimeError, ValueError), match=message):
        op(**arguments)
    assert_same_bytes(arguments, before)


@pytest.mark.parametrize(("kind", "limit"), [("step", "the fused step"), ("deferred", "log")])
def test_a_step_refuses_17_tokens(kind, limit, device):
    op, arguments = draw(kind, DeltaCase(lengths=(17,)), device)
    with pytest.raises(RuntimeError, match=f"{limit} allows 16 tokens a sequence, got 17"):
        op(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", OPS)
@pytest.mark.parametrize("name", ["q", "slots", "A_log", "out"])
def test_a_tensor_on_another_device(kind, name):
    op, arguments = draw(kind, VERIFY, "cuda")
    with pytest.raises(RuntimeError, match=f"{name} must be on the same device as state"):
        op(**arguments | {name: arguments[name].cpu()})
