"""prefill_delta_rule with the conv."""

import pytest
import torch
from op_checks import (
    FLOATS,
    assert_correct,
    assert_repeatable,
    assert_same_bytes,
    changed,
    snapshot,
)
from prefill_checks import check_convolved as check

from ebbtide import fused_delta_step, prefill_delta_rule
from ebbtide.checks import oracle, prefill_oracle
from ebbtide.checks.delta_cases import DeltaCase

CONVOLVED = "convolved_prefill"
RAGGED = (200, 1, 0, 64, 2, 17, 3, 129, 16, 65)
LAYERS = {
    "gdn": {},
    "gdn-interleaved": {"key_heads": 2, "group": 3, "interleaved": True},
    "kda": {"decay": "bounded", "key_heads": 2, "group": 1},
    "kda-fp32": {"decay": "channel", "raw_gates": False, "group": 1},
    "kda-shared-keys": {"decay": "channel"},
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
each_family = pytest.mark.parametrize("layer", [LAYERS["gdn"], LAYERS["kda"]], ids=["gdn", "kda"])


@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("sizes", [(16, 32), (96, 192), (128, 128), (256, 16)])
def test_in_fp32_it_is_as_exact_as_a_step(sizes, width, device):
    fields = {"key_dim": sizes[0], "value_dim": sizes[1], "conv_width": width, "conv_bias": True}
    case = DeltaCase((70, 1, 0, 2, 17), key_heads=1, dtype=torch.float32, slot_columns=2, **fields)
    assert_correct(prefill_delta_rule, case.layer_prefill(device))


@each_layer
@pytest.mark.gpu_smoke
def test_ragged_sequences_with_checkpoints(layer, prefill):
    check(prefill(RAGGED, CONVOLVED, slot_columns=2, **layer))


@each_family
@pytest.mark.parametrize("width", [2, 3, 4])
def test_every_short_length_and_checkpoint(width, layer, prefill):
    pairs = [(length, offset) for length in range(1, 6) for offset in range(length + 2)]
    pairs += [(40, 1), (40, 2), (40, 17)]
    lengths, offsets = zip(*pairs, strict=True)
    a = prefill(lengths, CONVOLVED, slot_columns=2, conv_width=width, conv_bias=True, **layer)
    a["checkpoint_offsets"][: len(pairs)] = torch.tensor(offsets)
    check(a)


@each_family
def test_a_checkpoint_in_the_sequences_own_slot_gives_way(layer, prefill):
    a = prefill((50, 2), CONVOLVED, slot_columns=2, **layer)
    check(a | {"checkpoint_slots": a["slots"]})


@each_family
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_type_and_layout_of_weights_and_histories(dtype, layer, prefill):
    a = prefill((40, 2), CONVOLVED, conv_bias=True, conv_channels_first=True, **layer)
    weight, bias = a["conv_weight"].T.to(dtype).contiguous().T, a["conv_bias"].to(dtype)
    check(a | {"conv_weight": weight, "conv_bias": bias, "conv_state": a["conv_state"].to(dtype)})


@each_family
@pytest.mark.parametrize("fp8", [False, True])
def test_channels_that_are_apart_or_misaligned(fp8, layer, prefill):
    dense, a = (prefill((70, 5), "layer_prefill", fp8=fp8, **layer) for _ in range(2))
    for name in ("q", "z", "out"):
        a[name] = a[name].mT.contiguous().mT
    a["v"] = torch.nn.functional.pad(a["v"], (1, 0))[..., 1:]
    # A fused norm sums in another order, which can tip a rounding.
    ours, theirs = (prefill_delta_rule(**x).float() for x in (a, dense))
    torch.testing.assert_close(ours, theirs, rtol=torch.finfo(a["out"].dtype).eps, atol=0)
    assert_same_bytes(a, snapshot({"state": dense["state"]}))


@each_family
def test_padding_is_not_read_and_what_follows_is_kept(layer, prefill):
    a = prefill((70, 30, 45), CONVOLVED, **layer)
    a["slots"][1], a["cu_seqlens"][3:] = 0, 130
    for name in "qkv":
        a[name][70:100] = a[name][130:] = torch.nan
    check(a)


@each_family
def test_lengths_beyond_the_tokens_are_clamped(layer, prefill):
    a = prefill((70, 30), CONVOLVED, **layer)
    a["cu_seqlens"][0], a["cu_seqlens"][2:] = -5, 2**31 - 1
    check(a)


@each_family
def test_out_may_be_v(layer, prefill):
    a, b = (prefill(RAGGED, CONVOLVED, slot_columns=2, conv_bias=True, **layer) for _ in range(2))
    assert torch.equal(prefill_delta_rule(**a | {"out": a["v"]}), prefill_delta_rule(**b))
    assert_same_bytes(a, snapshot({"state": b["state"]}))  # the histories share its pages


@each_family
def test_a_step_goes_on_from_a_prompt(layer, device):
    case = DeltaCase((21,), dtype=torch.float32, **layer)
    a = case.layer_prefill(device)
    exact = oracle.expected(prefill_delta_rule, a)["out"]
    for op, tokens in ((prefill_delta_rule, slice(20)), (fused_delta_step, slice(20, 21))):
        op(**a | {name: a[name][tokens] for name in ("q", "k", "v", "g", "beta", "z", "out")})
    assert oracle.error_in_tolerances(a["out"], exact) <= 1


@each_layer
def test_a_whole_layer_matches_float64(layer, device):
    case = DeltaCase((150, 40), conv_bias=True, **layer)
    assert prefill_oracle.error(case.layer_prefill(device)) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        DeltaCase((9000,), key_heads=4),  # in segments
        DeltaCase((3001, 500), key_heads=16),
        DeltaCase((3001, 500, 77), key_heads=48, group=1, decay="bounded"),
    ],
)
def test_a_full_gpu_is_right_and_gives_the_same_bytes_each_time(case):
    """The norm is checked apart. It magnifies the conv's rounding in a row that nearly cancels."""
    assert prefill_oracle.error(case.convolved_prefill("cuda")) <= 1
    assert_repeatable(prefill_delta_rule, case.layer_prefill("cuda"), 10)


@each_family
def test_graph_replay_follows_changed_lengths(layer, chunked):
    later = (1, 297, 2), (150, 0, 150)
    chunked.check_replays((100,) * 3, *later, kind="layer_prefill", slot_columns=2, **layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"conv_state": None}, "conv_state and conv_weight need each other"),
        (lambda a: {"conv_weight": None}, "conv_state and conv_weight need each other"),
        (lambda a: {"conv_state": None, "conv_weight": None}, "conv_bias needs conv_state"),
        (changed("conv_weight", lambda w: w[1:]), "conv_weight must have shape"),
        (changed("conv_weight", lambda w: w.repeat(1, 2)), "conv_weight must have 2 to 4 taps"),
        (changed("conv_state", lambda s: s[..., :2]), "conv_state needs 3 columns"),
        (changed("conv_state", lambda s: s[1:]), "conv_state must have shape"),
    ],
)
def test_bad_arguments(change, message, device):
    a = DeltaCase((3, 5), conv_bias=True).convolved_prefill(device)
    before = snapshot(a)
    with pytest.raises(RuntimeError, match=message):
        prefill_delta_rule(**a | change(a))
    assert_same_bytes(a, before)
