"""Heads that aren't powers of two up to 128, which the steps have separate kernels for."""

import pytest
import torch
from op_checks import FLOATS, OPS, assert_correct, assert_same_bytes, draw, snapshot

from ebbtide import deferred_delta_step, flush_log
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.ops.delta import KEY_DIMS, VALUE_DIMS

OLMO = {"key_dim": 96, "value_dim": 192, "group": 1}
WIDE = [(96, 192), (96, 16), (32, 192), (128, 256), (256, 64), (256, 256)]
every_op = pytest.mark.parametrize("kind", OPS)
# Each type of state has kernels of its own, while the CPU's reference is the same code for all.
every_state = pytest.mark.parametrize(
    ("on", "state_dtype"),
    [("cpu", torch.float32), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in FLOATS)],
    ids=str,
)


def assert_correct_with_doubled_beta(kind, case, device):
    op, arguments = draw(kind, case, device)
    assert_correct(op, arguments | {"beta_scale": 2.0})


@every_state
@pytest.mark.parametrize(
    ("kind", "decay", "key_dim", "value_dim"),
    [
        (kind, decay, *sizes)
        for kind in OPS
        for decay in ("head", "channel")
        for sizes in WIDE
        if (kind, decay, sizes[0]) != ("deferred", "channel", 256)
    ],
)
@pytest.mark.gpu_smoke
def test_wide_head_sizes(kind, decay, key_dim, value_dim, state_dtype, on):
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "state_dtype": state_dtype}
    case = DeltaCase((6, 1), slot_columns=6, key_heads=1, decay=decay, **sizes)
    assert_correct(*draw(kind, case, on))


@every_op
@every_state
@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.gpu_smoke
def test_olmos_layer(kind, tokens, state_dtype, on):
    routing = {"lengths": (tokens,) * 5, "slot_columns": tokens if tokens > 1 else 0}
    case = DeltaCase(**routing, **OLMO, state_dtype=state_dtype)
    assert_correct_with_doubled_beta(kind, case, on)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [1, 3, 6])
def test_each_launch_plan_of_olmos_layer(kind, tokens, state_dtype):
    for batch in (1, 2, 3, 7, 72 // tokens):
        routing = {"lengths": (tokens,) * batch, "slot_columns": tokens if tokens > 1 else 0}
        case = DeltaCase(**routing, **OLMO, key_heads=30, state_dtype=state_dtype)
        assert_correct_with_doubled_beta(kind, case, "cuda")


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("group", [1, 2, 3, 8, 11])
@pytest.mark.parametrize(("key_dim", "value_dim"), [(96, 192), (256, 256)])
def test_head_ratios_of_wide_heads(kind, key_dim, value_dim, group):
    sizes = {"key_heads": 1, "group": group, "key_dim": key_dim, "value_dim": value_dim}
    for tokens in (3, 16):
        assert_correct(*draw(kind, DeltaCase((tokens, 1), slot_columns=tokens, **sizes), "cuda"))


@pytest.mark.parametrize("decay", ["head", "channel"])
def test_long_keys_over_several_chunks(decay, device):
    case = DeltaCase((19, 8), key_heads=1, key_dim=256, value_dim=16, decay=decay)
    assert_correct(*draw("recurrent", case, device))


def test_a_log_refuses_a_gate_of_256_channels(device):
    arguments = DeltaCase(key_dim=256, value_dim=16, decay="channel").deferred(device)
    before = snapshot(arguments)
    with pytest.raises(RuntimeError, match="a log takes keys of up to 128, got 256"):
        deferred_delta_step(**arguments)
    with pytest.raises(RuntimeError, match="up to 256 and 128, got 16 and 256"):
        flush_log(arguments["log"], [arguments["state"]])
    assert_same_bytes(arguments, before)


@pytest.mark.parametrize(
    ("name", "field", "sizes"), [("q", "key_dim", KEY_DIMS), ("v", "value_dim", VALUE_DIMS)]
)
def test_the_ops_take_the_sizes_that_python_lists(name, field, sizes):
    op, arguments = draw("step", DeltaCase(**{field: 48}), "cpu")
    listed = f"{', '.join(map(str, sizes[:-1]))} or {sizes[-1]}"
    with pytest.raises(RuntimeError, match=f"the head size of {name} must be {listed}, got 48"):
        op(**arguments)
