"""`prefill_mamba` against float64."""

import itertools

import pytest
import torch
from op_checks import (
    FLOATS,
    assert_correct,
    assert_repeatable,
    assert_same_bytes,
    ints,
    restore,
    snapshot,
)

from ebbtide import prefill_mamba
from ebbtide.checks import mamba_prefill_oracle, oracle, prefill_oracle
from ebbtide.checks.mamba_cases import MambaCase

GPU = "cuda"
HALVES = [torch.bfloat16, torch.float16]
NO_CONV = dict.fromkeys(("conv_state", "conv_weight", "conv_bias"))
# With this many empty sequences, the launch plan gives each warp two blocks. With few, Hopper's
# CTAs get helpers.
CROWD = (0,) * 140
# Groups, heads to a group, dim and dstate: the released models' ratios, and the limits.
SHAPES = [(2, 12, 80, 128), (2, 8, 64, 128), (1, 48, 64, 128), (1, 3, 128, 256), (1, 17, 64, 256)]
SHAPES += [(3, 1, 64, 64), (2, 3, 80, 96), (2, 5, 16, 8), (1, 7, 32, 24), (1, 5, 48, 136)]


def draw(device, lengths, **fields):
    """The CPU's reference runs the same code for any size, so it gets small heads."""
    small = {"dim": 16, "dstate": 16} if device != GPU else {}
    return MambaCase(lengths, **small | fields).prefill(device)


def with_checkpoints(a, offsets):
    """Doubles the pools, and gives each sequence a checkpoint in the new half."""
    for name in ("state", "conv_state"):
        a[name] = torch.cat([a[name], torch.full_like(a[name], torch.nan)])
    offsets = [*offsets, *[0] * (len(a["slots"]) - len(offsets))]
    slots = a["slots"] + len(a["state"]) // 2
    return a | {"checkpoint_offsets": ints(offsets, slots.device), "checkpoint_slots": slots}


def check(a):
    """Histories are exact. Results with no bf16 in them have fp16's three more bits."""

    def error(actual, exact):
        if actual.ndim == 3 and actual.shape != a["out"].shape:
            same = actual.nan_to_num(9) == exact.to(actual.dtype).nan_to_num(9)
            return 0 if same.all() else torch.inf
        rows = (actual.double() != exact).any(-1)  # An untouched slot would dilute the error.
        factor = 1 if torch.bfloat16 in (a["x"].dtype, actual.dtype) else 8
        return factor * prefill_oracle.error_in_tolerances(actual[rows], exact[rows])

    assert_correct(prefill_mamba, a, measure=error)


@pytest.mark.gpu
@pytest.mark.gpu_smoke
@pytest.mark.parametrize(
    ("dtype", "padding"), [(HALVES[0], ()), (HALVES[0], CROWD), (HALVES[1], ())]
)
@pytest.mark.parametrize(("groups", "group", "dim", "dstate"), SHAPES)
def test_shapes(groups, group, dim, dstate, dtype, padding):
    sizes = {"groups": groups, "group": group, "dim": dim, "dstate": dstate}
    a = draw(GPU, (131, 0, 1, 32, 17, *padding), **sizes, dtype=dtype)
    assert mamba_prefill_oracle.error(a) <= (1 if dtype == torch.bfloat16 else 1 / 8)


@pytest.mark.gpu
@pytest.mark.gpu_smoke
def test_a_batch_too_large_for_helpers_and_too_small_for_two_blocks():
    assert mamba_prefill_oracle.error(draw(GPU, (131, 1, 40), groups=8, group=8, dim=64)) <= 1


@pytest.mark.parametrize(("dtype", "state_dtype"), list(itertools.product(HALVES, FLOATS)))
def test_types(device, dtype, state_dtype):
    check(draw(device, (40, 40), dtype=dtype, state_dtype=state_dtype))


@pytest.mark.gpu_smoke
@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("channels_first", [False, True])
def test_new_and_resumed_prompts_with_checkpoints(device, width, channels_first):
    """The last three checkpoints are none: at the start, past the end, and negative."""
    lengths = (1, 1, 2, 2, 3, 40, 40, 40, 70, 70, 64, 5, 5, 5)
    offsets = (1, 1, 1, 2, 2, 1, 2, 3, 32, 37, 64, 0, 6, -1)
    fields = {"conv_width": width, "conv_channels_first": channels_first, "conv_bias": width > 2}
    a = with_checkpoints(draw(device, lengths, **fields, groups=1), offsets)
    resumes = torch.arange(len(lengths), device=device) % 2 == channels_first
    a["state"][a["slots"][~resumes]] = a["conv_state"][a["slots"][~resumes]] = torch.nan
    check(a | {"has_initial_state": resumes})


def test_a_checkpoint_in_the_sequences_own_slot_gives_way(device):
    a = draw(device, (40, 9))
    check(a | {"checkpoint_offsets": ints([7, 9], device), "checkpoint_slots": a["slots"]})


@pytest.mark.parametrize(
    "change",
    [
        lambda a: NO_CONV,
        lambda a: NO_CONV | {"out": a["x"]},
        lambda a: {"D": None, "dt_bias": None},
        lambda a: {"D": torch.randn_like(a["x"][0], dtype=torch.float32)},
        lambda a: {"dt_softplus": False, "dt_limit": (0.01, 0.5), "dt": a["dt"].float()},
        lambda a: {name: a[name].float() for name in NO_CONV},
        lambda a: {"slots": None, "null_slot": -1} | {x: a[x][1:] for x in ("state", "conv_state")},
    ],
    ids=["no conv", "in place", "no D or bias", "D by row", "limits", "fp32 conv", "no slots"],
)
def test_options(device, change):
    a = draw(device, (70, 3))
    check(a | change(a))


@pytest.mark.parametrize("padding", [(), CROWD], ids=["few", "many"])
@pytest.mark.parametrize("layout", ["shifted", "spread", "transposed"])
def test_inputs_with_any_strides(device, layout, padding):
    """A rank's share of the heads can leave a projection's rows unaligned."""
    a = with_checkpoints(draw(device, (70, 3, *padding)), [2])
    for name in ("x", "B", "C"):
        tokens, heads, size = a[name].shape
        wide = a[name].new_full((tokens, heads, 2 * size + 1), torch.nan)
        views = {"shifted": wide[..., 1 : 1 + size], "spread": wide[..., 1::2]}
        a[name] = views.get(layout, a[name].mT.contiguous().mT).copy_(a[name])
    check(a)


@pytest.mark.parametrize("slots", [(0, 1, -1, 1000), (0, 0, -1, -1)], ids=["some", "all"])
def test_padding_gets_zeros_and_changes_no_state(device, slots):
    a = with_checkpoints(draw(device, (33, 5, 2, 40)), [1, 1, 1, 1])
    a["slots"] = ints(slots, device)
    check(a)
    assert not a["out"][:33].any()


def test_tokens_beyond_the_last_sequence_and_empty_batches_are_left_alone(device):
    a = draw(device, (5, 30))
    check(a | {"cu_seqlens": ints([0, 5, 20], device)})
    check(a | {"cu_seqlens": ints([0, 0, 0], device)})
    check(a | {name: a[name][:0] for name in ("x", "dt", "B", "C", "out")})


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_neighbours_nan_stays_there(device, poison):
    a = draw(device, (33, 7, 20))
    before = snapshot(a)
    clean = prefill_mamba(**a).clone(), a["state"].clone()
    restore(a, before)
    for name in ("x", "dt", "B", "C"):
        a[name][33:40] = poison
    a["state"][a["slots"][1]] = a["conv_state"][a["slots"][1]] = poison
    out, others = prefill_mamba(**a), a["slots"][::2]
    assert torch.equal(out[:33], clean[0][:33])
    assert torch.equal(out[40:], clean[0][40:])
    assert torch.equal(a["state"][others], clean[1][others])


def large_steps(a):
    a["dt"][::5] = 1000
    a["x"] /= 64  # keeps fp16's outputs finite


def strong_then_weak(a):
    a["dt"].fill_(-5)[::32] = 1000
    a["x"][::32] = 0
    a["A"].fill_(-1000)
    a["dt_bias"].fill_(-5)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "change",
    [lambda a: a["A"].fill_(-1e-9), lambda a: a["A"].fill_(-1e6), large_steps, strong_then_weak],
    ids=["decay near 1", "decay near 0", "dt of 1000", "strong then weak"],
)
def test_extreme_gates(device, change, dtype):
    a = draw(device, (100,), dtype=dtype) | NO_CONV | {"D": None}
    change(a)
    check(a)


@pytest.mark.parametrize(
    "scales",
    [
        {"x": 1e34, "state": 1e34},
        {"x": 1e-33, "state": 1e-33},
        {"B": 1e33, "state": 1e33, "C": 1e-33},
        {"B": 1e-33, "state": 1e-33, "C": 1e33},
    ],
    ids=str,
)
def test_the_ends_of_bf16s_range(device, scales):
    a = draw(device, (70,)) | NO_CONV
    for name, scale in scales.items():
        a[name] *= scale
    check(a)


def test_fp16_inputs_with_a_state_beyond_fp16s_range(device):
    a = draw(device, (70,), dtype=torch.float16) | NO_CONV
    for name, scale in {"x": 1e3, "B": 1e3, "state": 1e6, "C": 1e-4}.items():
        a[name] *= scale
    check(a)
    assert a["state"][1].abs().max() > torch.finfo(torch.float16).max


def test_the_oracle_in_chunks_agrees_with_the_reference():
    a = draw("cpu", (140, 3), conv_width=3) | {"dt_limit": (0.05, 0.5)}
    out, states = mamba_prefill_oracle.expected_in_chunks(a)
    exact = oracle.expected(prefill_mamba, a)
    torch.testing.assert_close(out, exact["out"])
    torch.testing.assert_close(states, exact["state"][a["slots"]])


@pytest.mark.gpu
@pytest.mark.gpu_smoke
@pytest.mark.parametrize(
    ("lengths", "offsets", "fields"),
    [
        ((2100,), (1024,), {}),
        ((512, 1537, 1100), (5, 513, 1100), {"dtype": torch.float16}),
        ((500, 1200, 3, 1400), (0, 7, 1, 1399), {"dstate": 256, "state_dtype": torch.bfloat16}),
        ((31, 2500, *CROWD), (0, 1000), {}),
        ((511, 40_000), (0, 20_001), {}),  # an empty first segment, and others of several runs
    ],
)
def test_long_prompts_that_are_cut(lengths, offsets, fields):
    """The decay is so weak that every segment counts. A checkpoint is a shorter prompt's state."""
    a = with_checkpoints(draw(GPU, lengths, groups=1, **fields), offsets)
    a["A"] /= 300
    exact_out, exact_states = mamba_prefill_oracle.expected_in_chunks(a)
    checkpoints = {}
    for n in (n for n, offset in enumerate(offsets) if offset):
        bounds = ints([0, offsets[n]], GPU) + sum(lengths[:n])
        prefix = a | {"slots": a["slots"][n : n + 1], "cu_seqlens": bounds}
        checkpoints[n] = mamba_prefill_oracle.expected_in_chunks(prefix)[1][0]
    assert_repeatable(prefill_mamba, a, 1)
    pairs = [(a["out"], exact_out), *zip(a["state"][a["slots"]], exact_states, strict=True)]
    pairs += [(a["state"][a["checkpoint_slots"][n]], exact) for n, exact in checkpoints.items()]
    assert all(prefill_oracle.error_in_tolerances(*pair) <= 1 for pair in pairs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [lambda a: {"out": a["x"]} | NO_CONV, lambda a: {"x": a["x"].mT.contiguous().mT}],
    ids=["in place", "transposed"],
)
def test_a_cut_prompts_x_and_out(change):
    """With a conv, the second pass reads x from `out`."""
    a = draw(GPU, (1200, 9), groups=1)
    check(a | change(a))


@pytest.mark.gpu
def test_a_long_padding_sequence_gets_zeros():
    a = draw(GPU, (1500, 4), groups=1)
    a["slots"][0] = 0
    check(a)


@pytest.mark.gpu
@pytest.mark.parametrize("bounds", [(900, 100, 3000, 2000), (-5, 2**31 - 1, 0, 2**30)])
def test_bounds_out_of_order_write_only_to_named_slots(bounds):
    a = with_checkpoints(draw(GPU, (1000, 1100, 900), groups=1), [0, 0, 0])
    prefill_mamba(**a | {"cu_seqlens": ints(bounds, GPU)})
    assert a["state"][0].isnan().all()
    assert a["state"][4:].isnan().all()


@pytest.mark.gpu
def test_a_graph_takes_its_lengths_from_the_device():
    captured, graph = draw(GPU, (10, 1990, 1000)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        prefill_mamba(**captured)
    for seed, lengths in enumerate([(3000, 0, 0), (999, 1001, 1000)], 1):
        fresh = draw(GPU, lengths, seed=seed)
        restore(captured, snapshot(fresh))
        graph.replay()
        prefill_mamba(**fresh)
        assert_same_bytes(captured, snapshot(fresh))


@pytest.mark.gpu
def test_a_full_gpu_gives_the_same_bits_each_time():
    a = draw(GPU, (700, 1300, 16, 5000, 333), groups=8, group=12)
    assert_repeatable(prefill_mamba, a, 20)
    assert a["out"].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
def test_offsets_past_2_to_the_31(dtype):
    """Rows of 2^21 elements put the last tokens that far in, as they do the last slots."""
    a = draw(GPU, (1000, 100), groups=1, dtype=dtype)
    before = snapshot(a)
    expected = prefill_mamba(**a).clone(), a["state"][1:].clone()
    restore(a, before)
    rows, used = a["x"].new_empty(1100, 1 << 21), 0
    for name in ("x", "B", "C", "out", "dt"):
        size = a[name][0].numel()
        a[name] = rows[:, used : used + size].view(a[name].shape).copy_(a[name])
        used += size
    pool = a["state"].new_empty(3, 1 << 30)[:, : a["state"][0].numel()]
    a["state"] = pool.view(a["state"].shape).copy_(a["state"])
    assert torch.equal(prefill_mamba(**a), expected[0])
    assert torch.equal(a["state"][1:], expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
def test_extra_memory_grows_by_less_than_the_inputs(dtype):
    def sizes(tokens):
        a = draw(GPU, (tokens,), groups=8, group=8, dim=64, dtype=dtype)
        torch.cuda.reset_peak_memory_stats()
        prefill_mamba(**a)
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return torch.tensor([extra, sum(a[name].nbytes for name in ("x", "dt", "B", "C"))])

    extra, inputs = sizes(32_768) - sizes(16_384)
    assert 0 < extra < inputs
