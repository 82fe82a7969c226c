"""Bad arguments of the Mamba-2 ops raise an error that names them, and nothing is written."""

import pytest
import torch
from op_checks import assert_same_bytes, changed, draw, misaligned, snapshot

from ebbtide import prefill_mamba
from ebbtide.checks.mamba_cases import MambaCase

VERIFY = MambaCase(lengths=(2, 2), slot_columns=2)


def seed(a, count=1):
    return a["state"].new_zeros(count, dtype=torch.int64)


def buffer(a, tokens=2):
    states = a["state"].new_zeros(2, tokens, *a["state"].shape[1:])
    return {"intermediate_states_buffer": states, "dst_state_batch_indices": None}


def dense(a):
    inputs = {name: a[name].unflatten(0, (2, 2)) for name in ("x", "dt", "B", "C", "out")}
    return inputs | {"cu_seqlens": None}


def scales(a):
    return a["state"].new_ones(a["state"].shape[:3])


COMMON = {
    "x must have shape": changed("x", lambda x: x[..., :64]),
    "x must be float32, bfloat16 or float16": changed("x", torch.Tensor.double),
    "dt must have shape": changed("dt", lambda x: x[:3]),
    "A must have shape": changed("A", lambda x: x[:3]),
    "C must have shape": changed("C", lambda x: x[:, :1]),
    "D must have shape": changed("D", lambda x: x[:3]),
    "dt_bias must be float32": changed("dt_bias", torch.Tensor.int),
    "state's 3 heads must be a positive multiple of B's 2": changed("state", lambda x: x[:, :3]),
    "dstate must be a multiple of 8 up to 256, got 12": changed("state", lambda x: x[..., :12]),
    "state must be contiguous in its last two": changed("state", lambda x: x[..., :64]),
    "state must have its address and strides aligned": changed("state", misaligned),
    "state must be float32": changed("state", torch.Tensor.double),
    "out is written to": changed("out", lambda x: x[:1].expand(x.shape)),
    "out can't be B or C": lambda a: {"out": a["B"].as_strided((4, 4, 80), (320, 80, 1))},
    "cu_seqlens must have one more entry": changed("cu_seqlens", lambda x: x[:0]),
    "rand_seed needs a float16 or bfloat16 state": lambda a: {"rand_seed": seed(a)},
    "rand_seed must be int64": lambda a: {"rand_seed": seed(a).int()},
    "rand_seed must have one element": lambda a: {"rand_seed": seed(a, 2)},
    "philox_rounds must be 1 to 64, got 0": lambda a: {"rand_seed": seed(a), "philox_rounds": 0},
}
OWN = {
    "update": {
        "B must be float32, bfloat16 or float16": changed("B", torch.Tensor.int),
        "z must have shape": lambda a: {"z": a["B"]},
        "algorithm must be 'auto', .* got 'diagonal'": lambda a: {"algorithm": "diagonal"},
        "backend must be one of": lambda a: {"backend": "triton"},
        "state_batch_indices must be int32 or int64": changed(
            "state_batch_indices", torch.Tensor.float
        ),
        "dst_state_batch_indices needs 2 rows": changed("dst_state_batch_indices", lambda x: x[:1]),
        "num_accepted_tokens needs state_batch_indices": changed(
            "state_batch_indices", lambda x: x[:, 0]
        ),
        "state needs 2 rows": lambda a: {"state": a["state"][:1], "state_batch_indices": None},
        "with cu_seqlens, x must be": lambda a: dense(a) | {"cu_seqlens": a["cu_seqlens"]},
        "dst_state_batch_indices allows 1 tokens a sequence, got 2": lambda a: (
            dense(a) | {"dst_state_batch_indices": a["dst_state_batch_indices"][:, :1]}
        ),
        "intermediate_states_buffer allows 1 tokens": lambda a: dense(a) | buffer(a, 1),
        "or dst_state_batch_indices, not both": lambda a: {
            "intermediate_states_buffer": buffer(a)["intermediate_states_buffer"]
        },
        "intermediate_states_buffer must be of state's dtype": lambda a: (
            buffer(a) | {"state": a["state"].half()}
        ),
        "state_scale is needed with an int16 state": changed("state", torch.Tensor.short),
        "state_scale needs an int16 state": lambda a: {"state_scale": scales(a)},
        "state_scale must have shape": lambda a: {
            "state": a["state"].short(),
            "state_scale": scales(a)[1:],
        },
        "intermediate_state_scales needs its buffer": lambda a: {
            "intermediate_state_scales": scales(a)
        },
        "retrieve_parent_token needs each token's state": lambda a: {
            "retrieve_parent_token": a["state_batch_indices"],
            "disable_state_update": True,
        },
    },
    "deferred": {
        "B must be of x's dtype": changed("B", torch.Tensor.float),
        "out must be of x's dtype": changed("out", torch.Tensor.float),
        "multiples of 16 up to 128 and 256, got 72": changed("state", lambda x: x[:, :, :72]),
        "arrivals needs 4 elements": changed("arrivals", lambda x: x[:3]),
        "arrivals must be int32": changed("arrivals", torch.Tensor.long),
        "conv_weight must have shape": changed("conv_weight", lambda x: x[1:]),
        "conv_state needs 3 columns, got 2": changed("conv_state", lambda x: x[..., :2]),
        "slots must be int32": changed("slots", torch.Tensor.long),
        "layer must be one of the log's 1, got 1": lambda a: {"layer": 1},
        "log.keys must have shape": lambda a: {
            "log": MambaCase(dstate=64).empty_log(3, a["x"].device)
        },
    },
}


@pytest.mark.parametrize(
    ("kind", "message"), [(kind, message) for kind in OWN for message in COMMON | OWN[kind]]
)
def test_bad_argument(kind, message, device):
    op, arguments = draw(kind, VERIFY, device)
    arguments |= (COMMON | OWN[kind])[message](arguments)
    before = snapshot(arguments)
    with pytest.raises((RuntimeError, ValueError), match=message):
        op(**arguments)
    assert_same_bytes(arguments, before)


PREFILL = {message: change for message, change in COMMON.items() if "_seed" not in message} | {
    "x must be bfloat16 or float16": changed("x", torch.Tensor.float),
    "B must be of x's dtype": changed("B", torch.Tensor.half),
    "dim must be a multiple of 16, got 72": changed("state", lambda x: x[:, :, :72].contiguous()),
    "out must have its address and strides aligned": changed("out", misaligned),
    "out must be contiguous in its last": changed("out", lambda x: x.mT.contiguous().mT),
    "with a conv, out can't be x": lambda a: {"out": a["x"]},
    r"dt_limit must be in ascending order, got \(1, 0\)": lambda a: {"dt_limit": (1, 0)},
    "slots must have shape": changed("slots", lambda x: x[:, None]),
    "has_initial_state must be bool": lambda a: {"has_initial_state": a["slots"]},
    "checkpoint_offsets and checkpoint_slots need": lambda a: {"checkpoint_slots": a["slots"]},
    "conv_state and conv_weight need each other": lambda a: {"conv_state": None},
    "conv_bias needs conv_state": lambda a: {"conv_state": None, "conv_weight": None},
    "conv_state needs 3 columns, got 2": changed("conv_state", lambda x: x[..., :2]),
}
del (
    PREFILL["x must be float32, bfloat16 or float16"],
    PREFILL["philox_rounds must be 1 to 64, got 0"],
)


@pytest.mark.parametrize("message", PREFILL)
def test_bad_prefill_argument(message, device):
    arguments = MambaCase(lengths=(3, 1)).prefill(device)
    arguments |= PREFILL[message](arguments)
    before = snapshot(arguments)
    with pytest.raises(RuntimeError, match=message):
        prefill_mamba(**arguments)
    assert_same_bytes(arguments, before)
