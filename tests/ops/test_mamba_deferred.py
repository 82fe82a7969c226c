"""The deferred Mamba-2 step against float64: alone, and over a run of steps."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import (
    FLOATS,
    LOG_ROUNDING,
    assert_correct,
    assert_same_bytes,
    ints,
    snapshot,
)

from ebbtide import commit_log, deferred_mamba_step, flush_log, selective_state_update
from ebbtide.checks import oracle
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.checks.oracle import relative_error
from ebbtide.ops.mamba import HEAD_DIMS, STATE_SIZES

PER_TOKEN = ("x", "B", "C", "dt")
VERIFY = MambaCase(lengths=(4, 2, 3), slot_columns=4)
check = partial(assert_correct, deferred_mamba_step)


@st.composite
def cases(draw):
    columns = draw(st.sampled_from([0, 0, 1, 2, 4, 4, 7, 16]))
    lengths = st.lists(st.integers(0, columns or 16), min_size=1, max_size=5)
    fields = {"lengths": lengths.map(tuple), "slot_columns": st.just(columns)}
    if draw(st.booleans()):  # Otherwise these fields are as in released models.
        fields |= {
            "dstate": st.sampled_from(STATE_SIZES),
            "dtype": st.sampled_from(FLOATS),
            "conv_width": st.integers(2, 4),
        }
    case = st.builds(
        MambaCase,
        groups=st.integers(1, 3),
        group=st.integers(1, 13),
        dim=st.sampled_from(HEAD_DIMS),
        state_dtype=st.sampled_from(FLOATS),
        conv_bias=st.booleans(),
        conv_channels_first=st.booleans(),
        seed=st.integers(0, 1000),
        **fields,
    )
    return draw(case)


def test_random_cases(device):
    @settings(max_examples=300 if device == "cuda" else 30, deadline=None, derandomize=True)
    @given(cases())
    def run(case):
        check(case.deferred(device))

    run()


@pytest.mark.gpu
@pytest.mark.parametrize("state_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("tokens", [1, 4, 6])
@pytest.mark.parametrize(
    ("heads", "groups", "dim", "dstate"),
    [
        (96, 8, 80, 128),
        (64, 8, 64, 128),
        (48, 1, 64, 128),
        (32, 2, 128, 256),
        (56, 8, 16, 96),
        (48, 4, 80, 96),
        (48, 4, 80, 256),
        (64, 2, 64, 64),
    ],
)
@pytest.mark.gpu_smoke
def test_each_launch_plan_of_released_shapes(heads, groups, dim, dstate, tokens, state_dtype):
    sizes = {"groups": groups, "group": heads // groups, "dim": dim, "dstate": dstate}
    sizes |= {"state_dtype": state_dtype, "slot_columns": tokens if tokens > 1 else 0}
    for batch in (1, 900 // heads, 2200 // heads):
        check(MambaCase(lengths=(tokens,) * batch, **sizes).deferred("cuda"))


@pytest.mark.parametrize("capacity", [1, 2, 9, 16])
def test_every_length_of_log(capacity, device):
    for tokens in {1, min(capacity, 3)}:
        check(MambaCase(lengths=(tokens,) * 17, groups=1, log_capacity=capacity).deferred(device))


@pytest.mark.parametrize("left_out", ["D", "dt_bias", "dt_softplus", "arrivals"])
def test_optional_arguments(left_out, device):
    arguments = VERIFY.deferred(device)
    arguments["dt"] = arguments["dt"].abs() + 5  # positive without softplus too
    check(arguments | {left_out: False if left_out == "dt_softplus" else None})


def test_without_slots_each_sequence_has_its_row(device):
    arguments = MambaCase().deferred(device)
    pools = {name: arguments[name][1:] for name in ("state", "conv_state")}
    check(arguments | pools | {"slots": None, "null_slot": -1, "arrivals": None})


def test_every_axis_may_be_strided(device):
    arguments = VERIFY.deferred(device)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and name not in ("state", "arrivals"):
            arguments[name] = torch.stack([value, value], -1)[..., 1]
    check(arguments)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("slots", [0, 1, -1]),
        ("slots", [2, 4, 2**31 - 1]),
        ("log_rows", [-1, 0, 4]),
        ("num_accepted", [0, 5, -9]),
        ("cu_seqlens", [0, 0, 4, 4]),
        ("cu_seqlens", [-3, 1, 7, 10**9]),
    ],
)
def test_padding_and_indices_out_of_range(name, values, device):
    check(VERIFY.deferred(device) | {name: ints(values, device)})


@pytest.mark.parametrize(("dt", "A"), [(100.0, -1e-3), (30.0, -1.0), (-100.0, -1.0), (0.0, 0.0)])
def test_extreme_steps(dt, A, device):
    arguments = VERIFY.deferred(device)
    arguments["dt"][:], arguments["A"][:] = dt, A
    check(arguments)
    assert arguments["out"].isfinite().all()


def test_a_rejected_token_leaves_no_trace(device):
    results = []
    for spoil in (False, True):
        arguments = MambaCase(lengths=(4,), slot_columns=4).deferred(device)
        fresh = {name: arguments[name].clone() for name in PER_TOKEN}
        for name in PER_TOKEN if spoil else ():
            arguments[name][2:] = torch.nan
        outputs = [deferred_mamba_step(**arguments)[:2].clone()]
        for accepted in (2, 4, 4, 4, 4):
            counts = arguments["num_accepted"].fill_(accepted)
            commit_log(arguments["log"], log_rows=arguments["log_rows"], num_accepted=counts)
            outputs.append(deferred_mamba_step(**arguments | fresh).clone())
        results.append(torch.cat(outputs))
    assert torch.equal(*results)


def whole_sequence(arguments, history, start, inputs, dt):
    """torch's conv1d and then selective_state_update, in float64, over one sequence's tokens."""
    weight, bias = arguments["conv_weight"].double(), arguments["conv_bias"].double()
    padded = torch.cat([history, inputs.T.double()], 1)
    convolved = F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).T
    shapes = [arguments[name].shape[1:] for name in "xBC"]
    parts = convolved.split([shape.numel() for shape in shapes], 1)
    x, B, C = (part.reshape(1, -1, *shape) for part, shape in zip(parts, shapes, strict=True))
    update = {"state": start[None], "x": x, "B": B, "C": C, "out": torch.empty_like(x)}
    update |= {name: arguments[name][:, None] for name in ("D", "dt_bias")}
    update |= {"dt": dt[None, ..., None], "A": arguments["A"][:, None, None], "dt_softplus": True}
    exact = oracle.expected(selective_state_update, update)
    return exact["out"][0], exact["state"][0]


@pytest.mark.parametrize(
    ("tokens", "capacity", "steps"), [(1, 16, 40), (2, 5, 20), (7, 9, 20), (4, 16, 400)]
)
def test_a_run_follows_the_recurrence(tokens, capacity, steps, device):
    """One head all but never forgets, which is where roundings would add up."""
    case = MambaCase(
        lengths=(tokens,),
        slot_columns=tokens if tokens > 1 else 0,
        dim=16,
        dstate=32,
        dtype=torch.float32,
        log_capacity=capacity,
    )
    a, rng = case.deferred(device), random.Random(0)
    a["A"][0] = -1e-6
    a["log"].cursors.zero_()
    counts = a["num_accepted"].fill_(1) if tokens > 1 else None
    history, start = a["conv_state"][1, :, :3].double(), a["state"][1].double()
    kept = []
    for _ in range(steps):
        for name in PER_TOKEN:
            a[name].normal_()
        out, accepted = deferred_mamba_step(**a), rng.randint(1, tokens)
        inputs = torch.cat([a[name].flatten(1) for name in "xBC"], 1)
        kept.append([values[:accepted].clone() for values in (inputs, a["dt"], out)])
        commit_log(a["log"], log_rows=a["log_rows"], num_accepted=counts and counts.fill_(accepted))
    assert not torch.equal(a["state"][1].double(), start)

    inputs, dt, outputs = map(torch.cat, zip(*kept, strict=True))
    exact_outputs, exact_state = whole_sequence(a, history, start, inputs, dt)
    for ours, exact in zip(outputs.chunk(4), exact_outputs.chunk(4), strict=True):
        assert relative_error(ours, exact) < LOG_ROUNDING
    flush_log(a["log"], [a["state"]], log_rows=a["log_rows"], slots=a["slots"])
    assert relative_error(a["state"][1], exact_state) < LOG_ROUNDING


@pytest.mark.gpu
def test_ctas_that_share_a_group_do_not_race():
    case = MambaCase(lengths=(4, 1, 3) * 33, slot_columns=4, groups=1, group=48, dim=64)
    results = []
    for _ in range(5):
        a = case.deferred("cuda")
        for _ in range(6):
            deferred_mamba_step(**a)
            commit_log(a["log"], log_rows=a["log_rows"], num_accepted=a["num_accepted"])
        results = results or snapshot(a)
        assert_same_bytes(a, results)
        assert not a["arrivals"].any()
