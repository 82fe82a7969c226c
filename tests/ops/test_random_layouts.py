"""Seeded shapes, types and strides for every op, and indices that point anywhere."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import FLOATS, assert_correct, assert_same_bytes, draw, snapshot
from prefill_checks import check_convolved

from ebbtide.checks import attention_oracle
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase

LENGTHS = st.lists(st.integers(0, 6), min_size=1, max_size=4).map(tuple)
COMMON = {"group": st.integers(1, 3), "seed": st.integers(0, 1000)}
TYPES = {"dtype": st.sampled_from(FLOATS), "state_dtype": st.sampled_from(FLOATS)}
DECAYS = st.sampled_from(["head", "channel", "bounded"])
SIZES = st.sampled_from([16, 64, 128])
DELTA = st.builds(
    DeltaCase, LENGTHS, key_dim=SIZES, value_dim=SIZES, decay=DECAYS, **COMMON, **TYPES
)
MAMBA = st.builds(MambaCase, LENGTHS, dim=SIZES, dstate=SIZES, **COMMON, **TYPES)
OPS = [(kind, DELTA) for kind in ("recurrent", "step", "deferred")]
OPS += [(kind, MAMBA) for kind in ("update", "deferred")]
OUTSIDE = [-(2**31), -2, 2**31 - 1, 2**24]
each_op = pytest.mark.parametrize(
    ("kind", "cases"), OPS, ids=lambda x: x if isinstance(x, str) else ""
)


def seeded(device):
    return settings(max_examples=60 if device == "cuda" else 12, deadline=None, derandomize=True)


def restrided(tensor, rng, dense_axes=0):
    """The same values, with the other axes in any order and with gaps."""
    free = tensor.ndim - dense_axes
    order = [*rng.sample(range(free), free), *range(free, tensor.ndim)]
    steps = [rng.choice([1, 1, 2]) if axis < free else 1 for axis in order]
    sizes = [tensor.shape[axis] * step for axis, step in zip(order, steps, strict=True)]
    view = tensor.new_zeros(sizes)[tuple(slice(None, None, step) for step in steps)]
    return view.permute([order.index(axis) for axis in range(tensor.ndim)]).copy_(tensor)


def restride(arguments, rng, dense_axes):
    """Expanded tensors stay so, and a log is always dense."""
    for name, value in arguments.items():
        is_free = isinstance(value, torch.Tensor) and all(value.stride()) and name != "arrivals"
        if is_free and rng.random() < 0.5:
            arguments[name] = restrided(value, rng, dense_axes.get(name, 0))
    return arguments


@each_op
def test_steps(kind, cases, device):
    @seeded(device)
    @given(cases, st.randoms(use_true_random=True))
    def check(case, rng):
        op, arguments = draw(kind, case, device)
        assert_correct(op, restride(arguments, rng, {"state": 2}))

    check()


@each_op
def test_slots_outside_the_pool_touch_none_of_it(kind, cases, device):
    """The pool is the middle of a larger one, so the slots next to it can be watched too."""

    @seeded(device)
    @given(cases, st.randoms(use_true_random=True))
    def check(case, rng):
        op, a = draw(kind, case, device)
        pools = {name: torch.cat([a[name]] * 3) for name in ("state", "conv_state") if name in a}
        count, before = len(a["state"]), snapshot(pools)
        slots = a["slots" if "slots" in a else "state_batch_indices"]
        slots.copy_(torch.tensor(rng.choices([*OUTSIDE, -1, count, count + 1], k=len(slots))))
        op(**a | {name: pool[count:-count] for name, pool in pools.items()})
        assert_same_bytes(pools, before)
        assert a["out"].isfinite().all()

    check()


def test_prefill(prefill):
    sizes = {} if prefill.algorithm == "chunked" else {"key_dim": SIZES, "dtype": TYPES["dtype"]}
    fields = {"decay": DECAYS, "state_dtype": TYPES["state_dtype"], "interleaved": st.booleans()}

    @seeded(prefill.device)
    @given(
        st.lists(st.integers(0, 150), min_size=1, max_size=3),
        st.sampled_from(["prefill", "convolved_prefill"]),
        st.fixed_dictionaries(COMMON | fields | sizes),
        st.randoms(use_true_random=True),
    )
    def check(lengths, kind, own, rng):
        arguments = prefill(lengths, kind, slot_columns=2, **own)
        rows = ("q", "k", "v", "g", "out") if prefill.algorithm == "chunked" else ()
        restride(arguments, rng, {"state": 2} | dict.fromkeys(rows, 1))
        (prefill.check if kind == "prefill" else check_convolved)(arguments)

    check()


@pytest.mark.usefixtures("needs_float8")
def test_attention(device):
    sequence = st.tuples(st.sampled_from([1, 1, 4, 17, 150]), st.integers(0, 700))
    cases = st.builds(
        AttentionCase,
        st.lists(sequence.map(lambda x: (x[0], sum(x))), min_size=1, max_size=4).map(tuple),
        kv_heads=st.integers(1, 3),
        group=st.integers(1, 9),
        head_size=st.sampled_from([64, 128, 256]),
        page_size=st.sampled_from([1, 5, 16, 48, 272]),
        layout=st.sampled_from(["token-major", "head-major", "separate"]),
        query_dtype=st.sampled_from([torch.bfloat16, torch.float16]),
        poisoned=st.just(False),
        seed=COMMON["seed"],
    )

    @seeded(device)
    @given(cases, st.randoms(use_true_random=True))
    def check(case, rng):
        a = case.draw(device)
        if rng.random() < 0.3:
            a["block_table"][-1, 0] = rng.choice([*OUTSIDE, len(a["k_cache"])])
        dense = {"q": 1, "out": 1, "k_cache": 1, "v_cache": 1}
        assert attention_oracle.error(restride(a, rng, dense)) <= 1

    check()
