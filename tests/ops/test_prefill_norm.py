"""prefill_delta_rule with the gated norm, against the norm in float64 of its plain outputs."""

import pytest
import torch
from op_checks import (
    FLOATS,
    assert_repeatable,
    assert_same_bytes,
    changed,
    snapshot,
)
from prefill_checks import check_normed as check

from ebbtide import prefill_delta_rule
from ebbtide.checks import prefill_oracle
from ebbtide.checks.delta_cases import DeltaCase

NORMED = "normed_prefill"
RAGGED = (700, 1, 0, 64, 17, 129, 16, 257)
GATES = {
    "head": {},
    "bounded": {"decay": "bounded"},
    "channel-fp32": {"decay": "channel", "raw_gates": False},
}
each_gate = pytest.mark.parametrize("gates", GATES.values(), ids=GATES)


@each_gate
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("gate", ["silu", "sigmoid"])
@pytest.mark.slow
def test_ragged_sequences_with_checkpoints(gate, fp8, gates, prefill):
    check(prefill(RAGGED, kind=NORMED, slot_columns=2, gate=gate, fp8=fp8, **gates))


@each_gate
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.gpu_smoke
def test_head_ratios(interleaved, gates, prefill):
    check(prefill((300, 30), kind=NORMED, key_heads=2, group=3, interleaved=interleaved, **gates))


@each_gate
def test_every_number_of_chunks_around_the_ring(gates, chunked):
    for length in range(8, 520, 16):
        check(chunked((length,), kind=NORMED, **gates))


@pytest.mark.parametrize("fp8", [False, True])
def test_a_prompt_in_segments(fp8, chunked):
    check(chunked((9000, 70), kind=NORMED, key_heads=2, slot_columns=2, fp8=fp8))


@pytest.mark.parametrize("weight_dtype", FLOATS)
def test_extreme_gates_a_large_eps_and_any_weights(weight_dtype, prefill):
    a = prefill((130, 20), kind=NORMED)
    a["z"][::2, :, ::5], a["z"][1::2, :, ::7] = -200, 60
    weights = a["norm_weight"].to(weight_dtype).repeat_interleave(2)[::2]
    check(a | {"norm_weight": weights, "norm_eps": 0.01})


@pytest.mark.parametrize(
    "fields",
    [
        {"key_dim": 96, "value_dim": 192},
        {"key_dim": 16, "value_dim": 256},
        {"value_dim": 16, "fp8": True},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
    ],
)
def test_what_cannot_be_chunked(fields, device):
    check(DeltaCase((40, 70), slot_columns=2, **fields).normed_prefill(device))


@each_gate
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.gpu_smoke
def test_padding_gives_zeros_and_what_follows_is_kept(fp8, gates, prefill):
    a = prefill((70, 30, 45), kind=NORMED, fp8=fp8, **gates)
    a["slots"][1], a["cu_seqlens"][3:] = 0, 130
    for name in ("q", "k", "v", "g", "beta", "z"):
        a[name][70:100] = a[name][130:] = torch.nan
    a["out"].fill_(3)
    check(a, tokens=slice(70))
    check(a, tokens=slice(100, 130))
    assert not a["out"][70:100].float().any()
    assert (a["out"][130:].float() == 3).all()


@pytest.mark.parametrize("name", ["v", "z"])
def test_out_may_be_an_input(name, prefill):
    a, b = (prefill(RAGGED, kind=NORMED) for _ in range(2))
    assert torch.equal(prefill_delta_rule(**a | {"out": a[name]}), prefill_delta_rule(**b))


@pytest.mark.parametrize("gate", ["silu", "sigmoid"])
def test_the_whole_op_matches_float64(gate, device):
    assert prefill_oracle.error(DeltaCase((150, 40), gate=gate).normed_prefill(device)) <= 1


@each_gate
@pytest.mark.parametrize("heads", [12, 32, 96])
@pytest.mark.gpu
def test_a_full_gpu_gives_the_same_bytes_each_time(heads, gates):
    a = DeltaCase((3001, 500), key_heads=heads, group=1, **gates).normed_prefill("cuda")
    assert_repeatable(prefill_delta_rule, a, 10, check)


@pytest.mark.parametrize("gates", [GATES["head"], GATES["bounded"]], ids=["gdn", "kda"])
def test_the_norm_is_fused_where_that_is_faster(gates, chunked):
    a = chunked((40, 20), kind="layer_prefill", group=1, **gates)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        prefill_delta_rule(**a)
        torch.cuda.synchronize()
    launched = " ".join(event.key for event in profile.key_averages())
    whole_heads, kda = bool(chunked.padding), bool(gates)
    fused = not whole_heads and not kda
    assert ("NormedStage" in launched, "norm_kernel" in launched) == (fused, not fused)


@each_gate
def test_graph_replay_follows_changed_lengths(gates, chunked):
    later = (1, 297, 2), (150, 0, 150)
    chunked.check_replays((100,) * 3, *later, kind=NORMED, slot_columns=2, **gates)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"z": None}, "z and norm_weight need each other"),
        (lambda a: {"norm_weight": None}, "z and norm_weight need each other"),
        (lambda a: {"z": None, "norm_weight": None}, "out_scale needs z and norm_weight"),
        (changed("z", lambda z: z[1:]), "z must have shape"),
        (changed("z", torch.Tensor.float), "z must be of q's dtype"),
        (changed("out", torch.Tensor.bfloat16), "out must be float8_e4m3fn"),
        (lambda a: {"norm_eps": 0.0}, "norm_eps must be positive"),
    ],
)
def test_bad_arguments(change, message, device):
    a = DeltaCase((3, 5), fp8=True).normed_prefill(device)
    before = snapshot(a)
    with pytest.raises(RuntimeError, match=message):
        prefill_delta_rule(**a | change(a))
    assert_same_bytes(a, before)
