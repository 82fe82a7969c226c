"""Shapes, types and layouts of the delta-rule ops, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import OPS, assert_correct, draw, small_heads

from ebbtide import fused_delta_step, recurrent_delta_rule
from ebbtide.checks.delta_cases import DeltaCase

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
HEAD_DIMS = [16, 32, 64, 128]
every_op = pytest.mark.parametrize("kind", OPS)


@st.composite
def cases(draw, longest, most_heads):
    columns = draw(st.sampled_from([0, 0, 1, 2, 4, 7, 16]))
    lengths = st.lists(st.integers(0, columns or longest), min_size=1, max_size=5)
    fields = {"lengths": lengths.map(tuple), "slot_columns": st.just(columns)}
    if draw(st.booleans()):  # Otherwise these fields are as in released models.
        fields |= {
            "key_dim": st.sampled_from(HEAD_DIMS),
            "value_dim": st.sampled_from(HEAD_DIMS),
            "dtype": st.sampled_from(FLOATS),
            "raw_gates": st.booleans(),
            "l2_norm": st.booleans(),
            "conv_width": st.integers(2, 4),
            "conv_bias": st.booleans(),
        }
    case = st.builds(
        DeltaCase,
        key_heads=st.sampled_from([1, 2, 3, most_heads]),
        group=st.integers(1, 4),
        state_dtype=st.sampled_from(FLOATS),
        decay=st.sampled_from(["head", "channel", "bounded"]),
        interleaved=st.booleans(),
        conv_channels_first=st.booleans(),
        gate=st.sampled_from(["silu", "sigmoid"]),
        fp8=st.booleans(),
        seed=st.integers(0, 1000),
        **fields,
    )
    return draw(case)


@every_op
@pytest.mark.slow
def test_random_cases(kind, device):
    examples, most_heads = (400, 16) if device == "cuda" else (30, 4)

    @settings(max_examples=examples, deadline=None, derandomize=True)
    @given(cases(40 if kind == "recurrent" else 16, most_heads))
    def check(case):
        assert_correct(*draw(kind, case, device))

    check()


@every_op
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value_dim", HEAD_DIMS)
@pytest.mark.parametrize("key_dim", HEAD_DIMS)
@pytest.mark.gpu_smoke
def test_head_sizes(kind, key_dim, value_dim, state_dtype, device):
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "state_dtype": state_dtype}
    assert_correct(*draw(kind, DeltaCase(lengths=(3, 1), slot_columns=3, **sizes), device))


@every_op
@pytest.mark.parametrize("group", [1, 3, 5, 6, 7, 12, 16, 32, 64, 128])
def test_head_ratios(kind, group, device):
    case = DeltaCase(
        lengths=(3, 1), key_heads=1, group=group, slot_columns=3, **small_heads(device)
    )
    assert_correct(*draw(kind, case, device))


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [1, 3, 6])
@pytest.mark.parametrize(
    ("group", "decay"), [(1, "channel"), (1, "head"), (2, "head"), (3, "head"), (4, "head")]
)
@pytest.mark.gpu_smoke
def test_each_launch_plan_of_released_shapes(kind, group, decay, tokens, state_dtype):
    for batch in (1, 2, 3, 7, 44 // group):
        case = DeltaCase(
            lengths=(tokens,) * batch,
            key_heads=16,
            group=group,
            decay=decay,
            state_dtype=state_dtype,
            slot_columns=tokens if tokens > 1 else 0,
        )
        assert_correct(*draw(kind, case, "cuda"))


@pytest.mark.parametrize("length", [15, 16, 17, 33, 300])
@pytest.mark.parametrize("decay", ["head", "channel"])
def test_long_sequences(length, decay, device):
    assert_correct(*draw("recurrent", DeltaCase(lengths=(length, 2), decay=decay), device))


@every_op
def test_scales(kind, device):
    op, arguments = draw(kind, DeltaCase(lengths=(2, 2)), device)
    assert_correct(op, arguments | {"scale": 0.7, "beta_scale": 2.0})


@every_op
def test_without_slots_each_sequence_has_its_row(kind, device):
    op, arguments = draw(kind, DeltaCase(lengths=(3, 3)), device)
    pools = {name: arguments[name][1:] for name in ("state", "conv_state") if name in arguments}
    assert_correct(op, arguments | pools | {"slots": None, "null_slot": -1})


@every_op
def test_every_axis_may_be_strided(kind, device):
    op, arguments = draw(kind, DeltaCase(lengths=(2, 3), slot_columns=3, conv_bias=True), device)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and name != "state":
            arguments[name] = torch.stack([value, value], -1)[..., 1]
    assert_correct(op, arguments)


def test_state_can_go_nowhere(device):
    arguments = DeltaCase(lengths=(3, 4), slot_columns=4).recurrent(device)
    pool = arguments["state"][1:].clone()
    assert_correct(recurrent_delta_rule, arguments | {"update_state": False})
    assert torch.equal(arguments["state"][1:], pool)


@pytest.mark.parametrize("rows", [None, [2, 0], [-1, 1], [3, 1]])
def test_state_can_go_to_scratch_rows(rows, device):
    arguments = DeltaCase(lengths=(3, 20)).recurrent(device)
    scratch = torch.zeros(3 if rows else 2, 20, 4, 128, 128, device=device)
    scratch_rows = rows and arguments["slots"].new_tensor(rows)
    extra = {"update_state": False, "scratch": scratch, "scratch_rows": scratch_rows}
    assert_correct(recurrent_delta_rule, arguments | extra)

    recurrent_delta_rule(**arguments)
    final = arguments["state"][arguments["slots"][1]]
    assert torch.equal(scratch[rows[1] if rows else 1, -1], final)


def test_fp8_output_saturates(device):
    arguments = DeltaCase(fp8=True).step(device)
    arguments["out_scale"].fill_(1e-4)
    assert_correct(fused_delta_step, arguments)
    assert arguments["out"].float().abs().max() == 448


@every_op
@pytest.mark.parametrize("fp8", [False, True])
def test_the_output_is_allocated_when_left_out(kind, fp8, device):
    op, arguments = draw(kind, DeltaCase(fp8=fp8), device)
    allocated = op(**draw(kind, DeltaCase(fp8=fp8), device)[1] | {"out": None})
    assert op(**arguments) is arguments["out"]
    assert allocated.dtype == arguments["out"].dtype
    assert torch.equal(allocated.float(), arguments["out"].float())
