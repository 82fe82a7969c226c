"""recurrent_delta_rule's store of each token's update, key and log decay."""

import pytest
import torch
from op_checks import FLOATS, assert_correct, assert_same_bytes, changed, snapshot

from ebbtide import recurrent_delta_rule
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase

TERMS = ("scratch_updates", "scratch_keys", "scratch_log_decays")


@pytest.mark.parametrize("state_dtype", FLOATS)
@pytest.mark.parametrize("lengths", [(4,), (1, 1), (4,) * 40, (3, 0, 20, 1)])
@pytest.mark.slow
def test_small_large_and_ragged_batches(lengths, state_dtype, device):
    case = DeltaCase(lengths, state_dtype=state_dtype)
    assert_correct(recurrent_delta_rule, case.recurrent_with_terms(device))


@pytest.mark.parametrize(
    "fields",
    [
        {"key_dim": 16, "value_dim": 64, "dtype": torch.float16},
        {"key_dim": 96, "value_dim": 192},
        {"key_heads": 1, "key_dim": 256, "value_dim": 256},
        {"raw_gates": False, "l2_norm": False, "dtype": torch.float32},
        {"interleaved": True, "group": 3},
    ],
)
def test_other_layers(fields, device):
    assert_correct(recurrent_delta_rule, DeltaCase((4, 17), **fields).recurrent_with_terms(device))


def test_replaying_the_terms_gives_the_state(device):
    case = DeltaCase((5, 5))
    plain, a = case.recurrent(device), case.recurrent_with_terms(device)
    assert torch.equal(recurrent_delta_rule(**a), recurrent_delta_rule(**plain))
    states = a["state"][a["slots"]].double()
    for t in range(5):
        update, key, log_decay = (a[name][a["scratch_rows"], t].double() for name in TERMS)
        states = states * log_decay.exp()[..., None, None] + update[..., None] * key[..., None, :]
    assert oracle.error_in_tolerances(plain["state"][a["slots"]], states) <= 1


def test_padding_bad_rows_and_a_long_sequence_store_nothing(device):
    a = DeltaCase((2, 2, 2, 5, 3)).recurrent_with_terms(device)
    a["slots"][0], a["scratch_rows"][1], a["scratch_rows"][2] = -1, -1, 10**6
    a |= {name: a[name][:, :3] for name in TERMS}
    assert_correct(recurrent_delta_rule, a)
    assert a["scratch_log_decays"].isfinite().any(2).sum() == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"scratch_keys": None}, "scratch_log_decays need each other"),
        (lambda a: {"update_state": True}, "pass update_state=False"),
        (lambda a: {"scratch": a["state"][:, None].repeat(1, 3, 1, 1, 1)}, "pass either scratch"),
        (lambda a: {"g": a["v"], "dt_bias": None}, "needs one g for each head"),
        (lambda a: {name: a[name][:, :2] for name in TERMS}, "allows 2 tokens a sequence, got 3"),
        (changed("scratch_keys", lambda x: x[1:]), "scratch_keys must have shape"),
        (changed("scratch_updates", torch.Tensor.half), "scratch_updates must be float32"),
        (changed("scratch_keys", lambda x: x.mT.contiguous().mT), "must be contiguous in its last"),
    ],
)
def test_bad_arguments(change, message, device):
    a = DeltaCase((3, 3)).recurrent_with_terms(device)
    before = snapshot(a)
    with pytest.raises(RuntimeError, match=message):
        recurrent_delta_rule(**a | change(a))
    assert_same_bytes(a, before)
