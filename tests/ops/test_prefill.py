"""prefill_delta_rule against float64, on each of its kernels."""

import pytest
import torch
from op_checks import (
    assert_correct,
    assert_repeatable,
    assert_same_bytes,
    changed,
    ints,
    snapshot,
)

from ebbtide import prefill_delta_rule, recurrent_delta_rule
from ebbtide.checks import oracle, prefill_oracle
from ebbtide.checks.delta_cases import DeltaCase

DECAYS = ["head", "channel", "bounded"]
RAGGED = (150, 1, 0, 64, 17, 129)
each_decay = pytest.mark.parametrize("decay", DECAYS)


@each_decay
@pytest.mark.parametrize("length", [1, 16, 63, 64, 65, 400])
def test_lengths(length, decay, prefill):
    prefill.check(prefill((length, length), decay=decay))


@each_decay
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.gpu_smoke
def test_new_sequences_and_checkpoints(state_dtype, decay, prefill):
    prefill.check(prefill(RAGGED, decay=decay, state_dtype=state_dtype, slot_columns=2))


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("key_heads", "group"), [(3, 1), (2, 3), (1, 5)])
def test_head_ratios(key_heads, group, interleaved, decay, prefill):
    heads = {"key_heads": key_heads, "group": group, "interleaved": interleaved}
    prefill.check(prefill((70, 30), decay=decay, **heads))


@pytest.mark.parametrize(
    ("heads", "decay"),
    [(32, "channel"), (64, "bounded"), (96, "bounded")],
    ids=["Kimi-Linear", "GLM-5.3-Flash", "Kimi-K3"],
)
@pytest.mark.slow
def test_released_kda_layers(heads, decay, device):
    a = DeltaCase((40, 9), key_heads=heads, group=1, decay=decay).prefill(device)
    assert prefill_oracle.error(a) <= 1


@pytest.mark.parametrize(("key_dim", "value_dim"), [(96, 192), (128, 128)])
def test_olmos_heads_and_doubled_beta(key_dim, value_dim, device):
    case = DeltaCase((150, 9), key_heads=30, group=1, key_dim=key_dim, value_dim=value_dim)
    assert prefill_oracle.error(case.prefill(device) | {"beta_scale": 2.0}) <= 1


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("l2_norm", [False, True])
def test_precomputed_gates(l2_norm, decay, prefill):
    a = prefill((200, 40), decay=decay, raw_gates=False, l2_norm=l2_norm)
    prefill.check(a | {"scale": 0.3, "beta_scale": 1.5})


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("log_decay", [0, -1e-4, -4.9, -6, -30, -1e4, -torch.inf])
def test_decays_of_any_strength(log_decay, decay, prefill):
    a = prefill((150, 16), decay=decay, raw_gates=False)
    a["g"][:40] = a["g"][150:] = log_decay
    a["g"][100, ..., ::2] = log_decay
    prefill.check(a)


@each_decay
@pytest.mark.parametrize("bias", [-12, 100])
def test_gates_at_their_extremes(bias, decay, prefill):
    a = prefill((130, 20), decay=decay)
    a["dt_bias"].fill_(bias)
    prefill.check(a)


@each_decay
@pytest.mark.parametrize("size", [2.0**-12, 2.0**14])
def test_keys_of_any_size(size, decay, prefill):
    a = prefill((130, 20), decay=decay)
    a["dt_bias"].fill_(8)
    a["q"][::3] *= size
    a["k"][::2] *= size
    a["k"][5] = a["q"][7] = 0
    prefill.check(a)


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("length", [16, 300])
@pytest.mark.parametrize("beta", [8, 4.6])
def test_a_repeated_key(beta, length, decay, prefill):
    """A chunk's 64 updates cancel along the key, while their roundings add up to 0.02."""
    a = prefill((length, 3), decay=decay)
    a["k"][:] = a["k"][0].clone()
    a["beta"].fill_(beta), a["dt_bias"].fill_(-12)
    prefill.check(a, cancellation=4)


@each_decay
def test_padding_and_what_follows_a_sequence_stay_out(decay, prefill):
    a = prefill((70, 30, 5, 9, 40), decay=decay, slot_columns=2)
    a["slots"][1], a["slots"][3] = 0, 10**6
    a["cu_seqlens"][5:] = 130
    for name in ("q", "k", "v", "g", "beta"):
        a[name][70:100] = a[name][105:114] = a[name][130:] = torch.nan
    prefill.check(a)


@pytest.mark.parametrize("decay", ["head", "channel"])
def test_checkpoints_at_the_edges_and_out_of_range(decay, prefill):
    a = prefill((128,) * 8, decay=decay, slot_columns=2)
    a["checkpoint_offsets"][:8] = ints([64, 128, 1, 0, -5, 129, 64, 64], prefill.device)
    a["checkpoint_slots"][6], a["checkpoint_slots"][7] = 0, 10**6
    prefill.check(a)


def test_out_may_be_v(prefill):
    a, b = prefill(RAGGED), prefill(RAGGED)
    assert torch.equal(prefill_delta_rule(**a | {"out": a["v"]}), prefill_delta_rule(**b))


def test_a_checkpoint_is_the_state_after_that_many_tokens(device):
    a = DeltaCase((30,), slot_columns=2, key_dim=16, value_dim=32).prefill(device)
    expected = a["state"][a["slots"]]
    inputs = (a[name][:20] for name in ("q", "k", "v", "g", "beta"))
    recurrent_delta_rule(*inputs, expected, A_log=a["A_log"], dt_bias=a["dt_bias"])
    prefill_delta_rule(**a)
    torch.testing.assert_close(a["state"][a["checkpoint_slots"]], expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"key_dim": 64},
        {"value_dim": 32},
        {"key_dim": 96, "value_dim": 192},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
    ],
)
def test_what_cannot_be_chunked_runs_token_by_token(fields, device):
    a = DeltaCase((40, 70), slot_columns=2, **fields).prefill(device)
    with pytest.raises(RuntimeError, match="algorithm 'chunked' needs"):
        prefill_delta_rule(**a, algorithm="chunked")
    assert_correct(prefill_delta_rule, a)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (changed("has_initial_state", torch.Tensor.int), "has_initial_state must be bool"),
        (changed("has_initial_state", lambda x: x[:1]), r"has_initial_state must have shape \[2\]"),
        (changed("checkpoint_offsets", torch.Tensor.long), "checkpoint_offsets must be int32"),
        (changed("checkpoint_slots", lambda x: x[:1]), r"checkpoint_slots must have shape \[2\]"),
        (changed("checkpoint_slots", lambda x: None), "need each other"),
        (changed("slots", lambda x: x[:, None]), "slots must have shape"),
        (lambda a: {"algorithm": "fast"}, "algorithm must be .* got 'fast'"),
        (
            lambda a: {"algorithm": "chunked", "k": a["k"][:1].expand_as(a["k"])},
            "positive multiples",
        ),
        (lambda a: {"algorithm": "chunked", "v": a["v"].mT.contiguous().mT}, "contiguous channels"),
    ],
)
def test_bad_arguments(change, message, device):
    a = DeltaCase((3, 5), slot_columns=2).prefill(device)
    before = snapshot(a)
    with pytest.raises(RuntimeError, match=message):
        prefill_delta_rule(**a | change(a))
    assert_same_bytes(a, before)


@each_decay
def test_the_oracle_for_long_prompts_is_the_reference(decay):
    a = DeltaCase((300, 21), decay=decay, key_dim=16, value_dim=32, interleaved=True).prefill("cpu")
    exact, (out, states) = (
        oracle.expected(prefill_delta_rule, a),
        prefill_oracle.expected_in_chunks(a),
    )
    torch.testing.assert_close(out, exact["out"], rtol=0, atol=1e-12)
    torch.testing.assert_close(states, exact["state"][a["slots"]], rtol=0, atol=1e-12)


def test_the_tolerance_sees_one_bad_row():
    exact = torch.randn(
        10_000, 128, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    result = exact.bfloat16()
    assert prefill_oracle.error_in_tolerances(result, exact) < 0.25
    result[77] *= 1.06
    assert prefill_oracle.error_in_tolerances(result, exact) > 1


@each_decay
def test_many_ragged_sequences_give_the_same_bytes_each_time(decay, chunked):
    a = chunked([n * 37 % 200 for n in range(1000)], decay=decay, slot_columns=2)
    assert_repeatable(prefill_delta_rule, a, 5, chunked.check)


@each_decay
def test_graph_replay_follows_changed_lengths(decay, chunked):
    chunked.check_replays((100,) * 3, (1, 297, 2), (150, 0, 150), decay=decay, slot_columns=2)
