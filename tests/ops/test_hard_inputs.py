"""Kinds of input that have broken other implementations of these ops."""

import random

import pytest
import torch
from op_checks import (
    OPS,
    SLOT_PER_TOKEN,
    assert_correct,
    assert_repeatable,
    draw,
    restore,
    small_heads,
    snapshot,
)

from ebbtide import recurrent_delta_rule
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase

every_op = pytest.mark.parametrize("kind", OPS)
VERIFY = DeltaCase(lengths=(4, 4), slot_columns=4)


def assign(tensor, values):
    tensor.copy_(torch.tensor(values))


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("name", ["state", "conv_state", "q", "v", "out"])
def test_offsets_past_32_bits(kind, name):
    op, near = draw(kind, DeltaCase(), "cuda")
    far = draw(kind, DeltaCase(), "cuda")[1]
    name = name if name in far else "k"
    dense = far[name].contiguous()
    strides = (2**31, *dense.stride()[1:])
    far[name] = torch.empty_strided(dense.shape, strides, dtype=dense.dtype, device="cuda")
    for row, content in zip(far[name], dense, strict=True):
        row.copy_(content)
    op(**near)
    op(**far)
    for written in set(oracle.WRITTEN) & set(near):
        for row, expected in zip(far[written], near[written], strict=True):
            torch.testing.assert_close(row, expected, rtol=0, atol=0, equal_nan=True)


@every_op
@pytest.mark.parametrize(
    ("slots", "null_slot", "padding"),
    [
        ([-1, 2], -1, [0]),
        ([0, -1], 0, [0, 1]),
        ([1, 2], 1, [0]),
        ([2, 3], 0, [1]),
        ([2**30, 1], 0, [0]),
    ],
)
def test_padding_gives_zeros_and_touches_no_slot(kind, slots, null_slot, padding, device):
    op, arguments = draw(kind, DeltaCase(), device)
    assign(arguments["slots"], slots)
    assert_correct(op, arguments | {"null_slot": null_slot})
    assert [n for n, row in enumerate(arguments["out"]) if not row.any()] == padding


@every_op
def test_slot_0_is_live_unless_it_is_the_null_slot(kind, device):
    op, arguments = draw(kind, DeltaCase(), device)
    pools = {name: arguments[name][1:] for name in ("state", "conv_state") if name in arguments}
    assign(arguments["slots"], [0, -1])
    assert_correct(op, arguments | pools | {"null_slot": -1})
    assert arguments["out"][0].any()


@pytest.mark.parametrize("kind", SLOT_PER_TOKEN)
def test_null_columns_of_a_verify_row_are_not_stored(kind, device):
    op, arguments = draw(kind, VERIFY, device)
    arguments["num_accepted"].fill_(1)
    assign(arguments["slots"][:, 2], [0, -1])
    assert_correct(op, arguments)


@every_op
@pytest.mark.parametrize("accepted", [[0, 5], [-(2**31), 2**31 - 1]])
def test_accepted_counts_are_clamped(kind, accepted, device):
    op, arguments = draw(kind, VERIFY, device)
    clamped = draw(kind, VERIFY, device)[1]
    assign(arguments["num_accepted"], accepted)
    assign(clamped["num_accepted"], [1, 4])
    assert_correct(op, arguments)
    assert torch.equal(arguments["out"], op(**clamped))


@every_op
def test_a_row_longer_than_its_slots_gives_nan_and_keeps_its_state(kind, device):
    op, arguments = draw(kind, VERIFY, device)
    assign(arguments["cu_seqlens"], [0, 5, 8])
    arguments["out"].zero_()
    slots = arguments["slots"][0]
    before = arguments["state"][slots]
    assert_correct(op, arguments)
    assert arguments["out"][:5].isnan().all()
    assert torch.equal(arguments["state"][slots], before)


@every_op
@pytest.mark.parametrize("bounds", [[0, 4, 4], [0, 4, 100], [-3, 2, 6], [0, 4, 2]])
def test_bounds_are_kept_within_the_tokens(kind, bounds, device):
    op, arguments = draw(kind, VERIFY, device)
    assign(arguments["cu_seqlens"], bounds)
    assert_correct(op, arguments)


@every_op
@pytest.mark.parametrize("lengths", [(0, 16, 0), (0, 0)])
def test_empty_sequences_keep_their_state(kind, lengths, device):
    assert_correct(*draw(kind, DeltaCase(lengths=lengths), device))


@pytest.mark.parametrize("empty", [1, 80])
def test_empty_sequences_around_a_long_one(empty, device):
    case = DeltaCase(
        lengths=(0, 64, *[0] * empty), state_dtype=torch.bfloat16, **small_heads(device)
    )
    assert_correct(*draw("recurrent", case, device))


@every_op
def test_padding_in_a_large_decode_batch(kind, device):
    case = DeltaCase(lengths=(1,) * 99, state_dtype=torch.bfloat16, **small_heads(device))
    op, arguments = draw(kind, case, device)
    arguments["slots"][::7] = 0
    assert_correct(op, arguments)


@every_op
@pytest.mark.parametrize(("decay", "log_gate", "tokens"), [("head", -30, 4), ("channel", -6, 16)])
def test_decay_underflow(kind, decay, log_gate, tokens, device):
    op, arguments = draw(kind, DeltaCase(lengths=(tokens,), decay=decay, raw_gates=False), device)
    arguments["g"].fill_(log_gate)
    assert_correct(op, arguments)
    assert arguments["out"].isfinite().all()


@every_op
@pytest.mark.parametrize("decay", ["head", "channel", "bounded"])
@pytest.mark.parametrize("value", [100, -100])
def test_gate_inputs_that_overflow_exp(kind, decay, value, device):
    op, arguments = draw(kind, DeltaCase(lengths=(2, 2), decay=decay), device)
    arguments["dt_bias"].zero_()
    arguments["g"].fill_(value)
    for name in {"beta", "z"} & set(arguments):
        arguments[name][0] = value
    assert_correct(op, arguments)
    assert arguments["out"].isfinite().all()


@every_op
def test_all_zero_inputs_and_state(kind, device):
    op, arguments = draw(kind, DeltaCase(), device)
    tensors = oracle.by_name(arguments)
    for name in {"q", "k", "v", "state", "conv_state", "cursors"} & set(tensors):
        tensors[name].zero_()
    assert not op(**arguments).any()


@pytest.mark.parametrize("kind", ["step", "deferred"])
@pytest.mark.parametrize("width", [2, 3, 4])
def test_an_infinite_query_spoils_only_its_conv_window(kind, width, device):
    op, arguments = draw(kind, DeltaCase(lengths=(6,), conv_width=width), device)
    arguments["q"][0, 0, 0] = torch.inf
    assert op(**arguments).flatten(1).isfinite().all(1).tolist() == [t >= width for t in range(6)]


@pytest.mark.parametrize("tokens", [16, pytest.param(16_384, marks=pytest.mark.slow)])
def test_one_key_repeated_with_almost_no_decay(tokens, device):
    arguments = DeltaCase(lengths=(tokens,), key_heads=1, group=1).recurrent(device)
    arguments["k"].copy_(arguments["k"][0].clone())
    arguments["beta"].fill_(8)
    arguments["g"].fill_(-8)
    # Every token multiplies by the same decay, so its rounding to fp32 compounds.
    assert_correct(recurrent_delta_rule, arguments, oracle.ARITHMETIC_ERROR + tokens * 2.0**-24)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sequence_has_the_same_bits_in_any_batch(kind, state_dtype):
    tokens = 64 if kind == "recurrent" else 4
    op, arguments = draw(
        kind, DeltaCase(lengths=(tokens,) * 40, key_heads=16, state_dtype=state_dtype), "cuda"
    )
    saved = snapshot(arguments)
    slot = arguments["slots"][0]
    among_many = op(**arguments)[:tokens].clone(), arguments["state"][slot].clone()
    for batch in (1, 3, 8):
        restore(arguments, saved)
        per_token = {"q", "k", "v", "g", "beta", "z", "out"} & set(arguments)
        fewer = {name: arguments[name][: batch * tokens] for name in per_token}
        fewer |= {name: arguments[name][:batch] for name in {"slots", "log_rows"} & set(arguments)}
        out = op(**arguments | fewer)
        assert torch.equal(out[:tokens], among_many[0])
        assert torch.equal(arguments["state"][slot], among_many[1])


@pytest.mark.gpu
@every_op
@pytest.mark.timeout(120, method="thread")
def test_a_thousand_ragged_sequences_finish(kind):
    lengths = tuple(random.Random(0).choices(range(17), k=1000))
    op, arguments = draw(kind, DeltaCase(lengths=lengths), "cuda")
    assert_correct(op, arguments)
    for _ in range(200):
        op(**arguments)
    assert arguments["out"].isfinite().all()


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("batch", [1, 5, 99])
def test_repeated_launches_give_identical_bytes(kind, batch):
    op, arguments = draw(
        kind, DeltaCase(lengths=(4,) * batch, key_heads=16, slot_columns=4), "cuda"
    )
    assert_repeatable(op, arguments, 4)


@pytest.mark.gpu
@every_op
def test_views_are_not_copied_and_the_host_does_not_wait(kind):
    op, arguments = draw(kind, VERIFY, "cuda")
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        op(**arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
