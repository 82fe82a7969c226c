"""selective_state_update against float64, by each algorithm."""

import inspect
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import FLOATS, assert_correct, assert_same_bytes, ints, snapshot

from ebbtide import selective_state_update
from ebbtide.checks import oracle
from ebbtide.checks.mamba_cases import MambaCase

PER_TOKEN = ("x", "dt", "B", "C", "out")
INDICES = ("state_batch_indices", "dst_state_batch_indices", "cu_seqlens", "num_accepted_tokens")
VERIFY = {"lengths": (4, 2, 3), "slot_columns": 4}
check = partial(assert_correct, selective_state_update)


def with_buffer(arguments, rows, tokens):
    buffer = arguments["state"].new_zeros(rows, tokens, *arguments["state"].shape[1:])
    return arguments | {"intermediate_states_buffer": buffer, "disable_state_update": True}


@st.composite
def fields(draw):
    columns = draw(st.sampled_from([0, 0, 1, 2, 4, 5, 9]))
    lengths = st.lists(st.integers(0, columns or 11), min_size=1, max_size=4)
    chosen = {
        "lengths": lengths.map(tuple),
        "slot_columns": st.just(columns),
        "groups": st.integers(1, 3),
        "group": st.integers(1, 5),
        "dim": st.sampled_from([1, 7, 16, 50, 64, 80, 128, 200]),
        "state_dtype": st.sampled_from(FLOATS),
        "seed": st.integers(0, 1000),
    }
    if draw(st.booleans()):  # Otherwise these fields are as in released models.
        chosen["dstate"] = st.sampled_from([8, 24, 64, 96, 128, 136, 256])
        chosen["dtype"] = st.sampled_from(FLOATS)
    return draw(st.fixed_dictionaries(chosen))


def test_random_cases(ssu):
    @settings(max_examples=150 if ssu.device == "cuda" else 30, deadline=None, derandomize=True)
    @given(fields())
    def run(chosen):
        check(ssu(**chosen))

    run()


def test_auto(device):
    check(MambaCase(**VERIFY).update(device))


@pytest.mark.parametrize("state_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dstate", [64, 96, 128, 256])
@pytest.mark.parametrize("dim", [64, 80, 128])
@pytest.mark.gpu_smoke
def test_head_sizes(dim, dstate, state_dtype, ssu):
    for routing in ({}, VERIFY):
        check(ssu(dim=dim, dstate=dstate, state_dtype=state_dtype, **routing))


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("heads", "groups", "dim", "dstate"),
    [(96, 8, 80, 128), (64, 8, 64, 128), (48, 1, 64, 128), (32, 2, 128, 256), (8, 1, 64, 96)],
)
@pytest.mark.slow
def test_released_shapes(heads, groups, dim, dstate, state_dtype, ssu):
    sizes = {"groups": groups, "group": heads // groups, "dim": dim, "dstate": dstate}
    batches = [((1,), 0), ((3,), 3)]
    if ssu.device == "cuda":  # More sequences change the launch plan.
        batches += [((1,) * 5, 0), ((2, 1, 1, 2), 2)]
    for lengths, columns in batches:
        check(ssu(lengths=lengths, slot_columns=columns, state_dtype=state_dtype, **sizes))


@pytest.mark.parametrize("tokens", [2, 4, 5, 37])
def test_dense_tokens(tokens, ssu):
    arguments = ssu(lengths=(tokens, tokens))
    assert arguments["x"].ndim == 4
    check(arguments | {"cache_steps": tokens})


@pytest.mark.parametrize("left_out", ["D", "dt_bias", "dt_softplus"])
def test_optional_terms(left_out, ssu):
    arguments = ssu(**VERIFY)
    arguments["dt"] = arguments["dt"].abs() + 5
    check(arguments | {left_out: False if left_out == "dt_softplus" else None})


@pytest.mark.parametrize("dstate", [96, 256])
@pytest.mark.parametrize("weight_dtype", FLOATS, ids=str)
def test_a_gate_and_weights_that_differ_everywhere(weight_dtype, dstate, ssu):
    arguments = ssu(lengths=(6, 1), dstate=dstate)
    for name in ("dt", "D", "dt_bias", "A"):
        own = arguments[name] * torch.rand(arguments[name].shape, device=ssu.device)
        arguments[name] = own.to(weight_dtype)
    check(arguments | {"z": torch.randn_like(arguments["x"])})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("names", ["B C", "B", "C", "x", "z", "out"])
def test_each_tensor_has_a_type_of_its_own(names, dtype, ssu):
    arguments = ssu(**VERIFY)
    if names == "z":
        arguments["z"] = arguments["x"].flip(0)
    check(arguments | {name: 1.01 * arguments[name].to(dtype) for name in names.split()})


@pytest.mark.gpu_smoke
def test_every_axis_may_be_strided(ssu):
    arguments = ssu(**VERIFY)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and name != "state":
            arguments[name] = torch.stack([value, value], -1)[..., 1]
    check(arguments)


def test_int64_indices(ssu):
    arguments = ssu(**VERIFY)
    arguments |= {name: arguments[name].long() for name in INDICES}
    arguments["state_batch_indices"][1] += 2**32
    arguments["dst_state_batch_indices"][0, 1] -= 2**32
    arguments["num_accepted_tokens"][2] = 2**32
    check(arguments)


def test_without_indices_each_sequence_has_its_row(ssu):
    arguments = ssu(lengths=(2, 2))
    check(arguments | {"state": arguments["state"][1:], "state_batch_indices": None})


def test_one_head_needs_no_head_axis(ssu):
    full, bare = (ssu(groups=1, group=1) for _ in range(2))
    bare |= {name: bare[name][:, 0] for name in (*PER_TOKEN, "state")}
    bare |= {name: bare[name][0] for name in ("A", "D", "dt_bias")} | {"out": None}
    assert torch.equal(selective_state_update(**bare), selective_state_update(**full))
    assert torch.equal(bare["state"][1:], full["state"][1:, 0])


def test_cache_steps_gives_single_tokens_an_axis(ssu):
    expected = selective_state_update(**ssu())[:, None]
    for out in (None, torch.empty_like(expected)):
        assert torch.equal(selective_state_update(**ssu() | {"out": out}, cache_steps=1), expected)


def test_indices_may_have_rows_to_spare(ssu):
    arguments = ssu(**VERIFY)
    check(arguments | {"cu_seqlens": arguments["cu_seqlens"][:3]})


def test_the_last_state_can_go_to_another_slot(ssu):
    arguments = ssu(**VERIFY)
    table = arguments["state_batch_indices"]
    slots = {"state_batch_indices": table[:, 0], "dst_state_batch_indices": table[:, 1]}
    check(arguments | slots | {"num_accepted_tokens": None})


def test_the_pool_can_stay_as_it_is(ssu):
    arguments = ssu(**VERIFY)
    pool = arguments["state"][1:].clone()
    check(arguments | {"disable_state_update": True})
    assert torch.equal(arguments["state"][1:], pool)


@pytest.mark.parametrize("disabled", [False, True])
@pytest.mark.parametrize("rows", [None, [2, 0], [-1, 1], [3, 1]])
def test_intermediate_states(rows, disabled, ssu):
    arguments = with_buffer(ssu(lengths=(6, 6), state_dtype=torch.bfloat16), 3, 7)
    arguments["intermediate_state_indices"] = rows and ints(rows, ssu.device)
    check(arguments | {"disable_state_update": disabled})
    assert arguments["intermediate_states_buffer"].any()


@pytest.mark.parametrize("in_buffer", [False, True])
def test_each_path_of_a_tree_is_a_chain(in_buffer, ssu):
    parents = [-1, 0, 0, 1, 2, 2, 0, 3]
    tree = ssu(lengths=(8,), slot_columns=8)
    tree["num_accepted_tokens"].fill_(1)
    if in_buffer:
        tree = with_buffer(tree, 9, 8) | {"dst_state_batch_indices": None}
    start = tree["state"][tree["state_batch_indices"][:, 0]]
    check(tree | {"retrieve_parent_token": ints([parents], ssu.device)})
    for path in ([0, 1, 3, 7], [0, 2, 4], [0, 2, 5], [0, 6]):
        chain = ssu(lengths=(8,), slot_columns=8) | dict.fromkeys(INDICES)
        chain |= {name: tree[name][None, path] for name in PER_TOKEN} | {"state": start.clone()}
        assert torch.equal(selective_state_update(**chain)[0], tree["out"][path])


def test_a_parent_that_is_no_earlier_token_means_the_previous_one(ssu):
    plain, tree = (with_buffer(ssu(lengths=(4,)), 2, 4) for _ in range(2))
    tree["retrieve_parent_token"] = ints([[0, 1, 2**31 - 1, -7]], ssu.device)
    assert torch.equal(selective_state_update(**tree), selective_state_update(**plain))


@pytest.mark.parametrize("pad", [0, -1, 3, 10**6])
def test_padding_starts_from_zeros_and_stores_nothing(pad, ssu):
    for routing in ({"lengths": (1, 1, 1)}, VERIFY):
        arguments = ssu(**routing) | {"pad_slot_id": pad % 10**6}
        arguments["state_batch_indices"][1] = pad
        check(arguments)
        assert arguments["out"].isfinite().all()


def test_a_padded_destination_is_skipped(ssu):
    arguments = ssu(**VERIFY)
    destinations = arguments["dst_state_batch_indices"].clone()
    destinations[0] = ints([0, -1, 2**31 - 1, 13], ssu.device)
    check(arguments | {"dst_state_batch_indices": destinations})


def test_accepted_counts_are_clamped(ssu):
    check(ssu(**VERIFY) | {"num_accepted_tokens": ints([0, 5, -(2**31)], ssu.device)})


@pytest.mark.parametrize("bounds", [[0, 0, 4, 4], [-3, 2, 5, 9], [0, 4, 8, 10**9], [0, 1, 7, 9]])
def test_sequences_that_are_empty_outside_or_too_long(bounds, ssu):
    check(ssu(**VERIFY) | {"cu_seqlens": ints(bounds, ssu.device)})


@pytest.mark.parametrize(("dt", "A"), [(100.0, -1e-3), (30.0, -1.0), (-100.0, -1.0), (0.0, 0.0)])
def test_extreme_steps(dt, A, ssu):
    arguments = ssu(**VERIFY)
    # Equal steps with no decay can cancel exactly, and look like a value that was never written.
    arguments["dt"][..., 0] += dt
    arguments["A"][:, 0, 0] = A
    check(arguments)
    assert arguments["out"].isfinite().all()


def test_a_later_nan_spares_earlier_tokens(ssu):
    arguments = ssu(lengths=(4,), slot_columns=4)
    for name in ("x", "B", "C"):
        arguments[name][2:] = torch.nan
    check(arguments)
    assert arguments["out"][:2].isfinite().all()


def test_the_output_may_replace_x(ssu):
    expected = selective_state_update(**ssu(lengths=(6, 3)))
    arguments = ssu(lengths=(6, 3))
    assert torch.equal(selective_state_update(**arguments | {"out": arguments["x"]}), expected)


@pytest.mark.parametrize("dstate", [96, 128, 256])
@pytest.mark.parametrize("in_buffer", [False, True])
@pytest.mark.gpu_smoke
def test_an_int16_state(in_buffer, dstate, ssu):
    """The state is the float32 result, to within half a quantisation step of its row."""
    wide = ssu(lengths=(5, 5), dstate=dstate, dtype=torch.float32)
    levels = torch.randint_like(wide["state"], -32767, 32768, dtype=torch.int16)
    scales = torch.rand(levels.shape[:3], device=ssu.device) * 1e-4
    levels[:, 0, 3], wide["x"][:, :, 0, 3] = 0, 0
    wide["state"] = levels * scales[..., None]
    narrow = wide | {"state": levels, "state_scale": scales[..., None]}
    name = "intermediate_states_buffer" if in_buffer else "state"
    if in_buffer:
        wide, narrow = with_buffer(wide, 3, 5), with_buffer(narrow, 3, 5)
        scales = narrow["intermediate_state_scales"] = wide[name][..., 0].clone()

    exact = oracle.expected(selective_state_update, wide)
    assert oracle.error_in_tolerances(selective_state_update(**narrow), exact["out"]) <= 1
    levels, scales, states = narrow[name][1:], scales[1:, ..., None], exact[name][1:]
    arithmetic = oracle.ARITHMETIC_ERROR * states.square().mean().sqrt()
    assert ((levels * scales - states).abs() <= scales / 2 + arithmetic).all()
    assert torch.equal(levels.abs().amax(-1), 32767 * states.any(-1).short())


def test_an_empty_int16_pool_leaves_only_padding(ssu):
    padded = ssu() | {"state_batch_indices": ints([-1] * len(MambaCase().lengths), ssu.device)}
    expected = selective_state_update(**padded | {"out": None})
    levels = padded["state"].new_empty(0, *padded["state"].shape[1:], dtype=torch.int16)
    empty = {
        "state": levels,
        "state_scale": levels.new_empty(levels.shape[:3], dtype=torch.float32),
    }
    torch.testing.assert_close(selective_state_update(**padded | empty), expected)


def test_a_nan_reaches_an_int16_states_scale(ssu):
    arguments = ssu(lengths=(1,))
    scales = torch.ones(arguments["state"].shape[:3], device=ssu.device)
    arguments |= {"state": arguments["state"].nan_to_num().short(), "state_scale": scales}
    arguments["B"][0, 0, 77] = torch.nan
    selective_state_update(**arguments)
    assert scales[1].isnan().all(1).tolist() == [True, True, False, False]


@pytest.mark.gpu
def test_slots_past_32_bit_offsets(gpu_ssu):
    arguments = gpu_ssu(lengths=(2,), slot_columns=2, state_dtype=torch.bfloat16)
    near = arguments["state"]
    far = near.new_empty(2**31 + near.stride(0)).as_strided(near.shape, (2**30, *near.stride()[1:]))
    far.copy_(near)
    expected = selective_state_update(**arguments | {"out": None})
    assert torch.equal(selective_state_update(**arguments | {"state": far}), expected)
    assert torch.equal(far[1:], near[1:])


@pytest.mark.gpu
def test_a_large_ragged_batch_repeats_exactly(gpu_ssu):
    first, *others = (gpu_ssu(lengths=(1, 0, 6, 3, 2) * 200, dim=128) for _ in range(5))
    selective_state_update(**first)
    for arguments in others:
        selective_state_update(**arguments)
        assert_same_bytes(arguments, snapshot(first))


@pytest.mark.gpu
@pytest.mark.parametrize("state_dtype", FLOATS, ids=str)
def test_a_sequence_has_the_same_bits_in_any_batch(state_dtype, gpu_ssu):
    many, one = (gpu_ssu(lengths=(3,) * 99, state_dtype=state_dtype) for _ in range(2))
    one |= {name: one[name][:1] for name in PER_TOKEN}
    assert torch.equal(selective_state_update(**one), selective_state_update(**many)[:1])


@pytest.mark.gpu
@pytest.mark.parametrize("state_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("routing", [{"lengths": (1, 1, 1)}, VERIFY], ids=["decode", "verify"])
@pytest.mark.parametrize(("name", "dstate"), [("B", 64), ("C", 96), ("B", 128), ("C", 256)])
def test_alignment_changes_no_bit(name, dstate, routing, state_dtype, gpu_ssu):
    """Aligned vectors have a kernel of their own."""
    aligned, shifted = (
        gpu_ssu(dstate=dstate, state_dtype=state_dtype, **routing) for _ in range(2)
    )
    shifted[name] = torch.nn.functional.pad(shifted[name], (1, 0))[..., 1:]
    assert torch.equal(selective_state_update(**aligned), selective_state_update(**shifted))
    assert torch.equal(aligned["state"][1:], shifted["state"][1:])


def test_the_reference_is_the_attention_form_of_mamba2():
    a = MambaCase(lengths=(9,), groups=1, dim=8, dstate=16).update("cpu")
    x, dt, B, C = (a[name][0].double() for name in ("x", "dt", "B", "C"))
    steps = torch.nn.functional.softplus(dt + a["dt_bias"])[:, :, 0]
    elapsed = (steps * a["A"][:, 0, 0]).cumsum(0).T
    scores = ((elapsed[:, :, None] - elapsed[:, None]).exp() * (C[:, 0] @ B[:, 0].T)).tril()
    y = torch.einsum("hts,sh,shd->thd", scores, steps, x) + a["D"] * x
    y += torch.einsum("ht,hdn,tn->thd", elapsed.exp(), a["state"][1].double(), C[:, 0])
    torch.testing.assert_close(oracle.expected(selective_state_update, a)["out"][0], y)


@pytest.mark.slow
def test_the_arguments_are_flashinfers():
    mamba = pytest.importorskip("flashinfer.mamba")

    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    theirs = parameters(mamba.selective_state_update)
    assert parameters(selective_state_update)[: len(theirs)] == theirs
