"""The deferred steps with the conv's history in a scratch, and a step that is folded at once."""

import pytest
import torch
from op_checks import LOG_ROUNDING, assert_correct, draw, ints

from ebbtide import commit_log, flush_log
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.checks.oracle import error_in_tolerances, relative_error
from ebbtide.ops.log import fold_step
from ebbtide.reference.log import Entries

FAMILIES = {
    "GDN": (DeltaCase, {}),
    "KDA": (DeltaCase, {"decay": "channel", "group": 1}),
    "Mamba-2": (MambaCase, {"group": 3}),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def few_and_many(few):
    """Runs a test with `few` sequences on each device, and with many on a GPU."""
    on_gpu = [pytest.param("cuda", count, marks=pytest.mark.gpu) for count in (few, 700)]
    return pytest.mark.parametrize(("device", "sequences"), [("cpu", few), *on_gpu])


def with_scratch(family, lengths, device, tokens=None, **fields):
    kind, own = FAMILIES[family]
    case = kind(lengths, **own | fields)
    op, a = draw("deferred", case, device)
    shape = (len(a["log"].cursors), case.channels, case.conv_width - 2 + (tokens or max(lengths)))
    scratch = torch.full(shape, torch.nan, dtype=case.dtype, device=device)
    return op, a | {
        "conv_scratch": scratch if case.conv_channels_first else scratch.mT.contiguous().mT
    }


@each_family
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    ("lengths", "width"), [((4, 4, 4), 4), ((7, 0, 1), 4), ((1, 1), 2), ((3, 2), 2)]
)
def test_the_scratch_takes_the_history(lengths, width, channels_first, family, device):
    op, a = with_scratch(
        family, lengths, device, conv_width=width, conv_channels_first=channels_first
    )
    before = a["conv_state"].clone()
    assert_correct(op, a)
    assert torch.equal(a["conv_state"][1:], before[1:])
    inputs = torch.cat([a[name].flatten(1) for name in ("qkv" if "q" in a else "xBC")], 1)
    history = torch.cat([before[a["slots"][0], :, 1:], inputs[: lengths[0]].T], 1)
    assert torch.equal(a["conv_scratch"][a["log_rows"][0]], history)


@each_family
def test_padding_and_overlong_sequences_write_no_history(family, device):
    op, a = with_scratch(family, (2, 2, 2, 5), device, tokens=4)
    a["slots"][0], a["log_rows"][1] = -1, 10**6
    op(**a)
    assert not a["out"][:4].any()
    assert a["out"][6:].isnan().all()
    written = ~a["conv_scratch"].isnan().flatten(1).all(1)
    assert written.nonzero().tolist() == [[a["log_rows"][2]]]


@each_family
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"num_accepted": a["slots"]}, "either conv_scratch or num_accepted"),
        (lambda a: {"conv_scratch": a["conv_scratch"][1:]}, "conv_scratch must have shape"),
        (lambda a: {"conv_scratch": a["conv_scratch"].float()}, "conv_state's dtype"),
        (lambda a: {"conv_scratch": a["conv_scratch"].contiguous()}, "stride between columns"),
        (lambda a: {"conv_scratch": a["conv_scratch"][..., :5]}, "conv_scratch allows 3 tokens"),
    ],
)
def test_a_bad_scratch(change, message, family, device):
    op, a = with_scratch(family, (4, 4), device)
    with pytest.raises(RuntimeError, match=message):
        op(**a | change(a))


@each_family
@few_and_many(3)
def test_a_flush_of_every_sequence(sequences, family, device):
    op, a = with_scratch(family, (4,) * sequences, device)
    log, rows, slots = a["log"], a["log_rows"], a["slots"]
    log.cursors.zero_()
    op(**a)
    accepted = slots % 4 + 1
    commit_log(log, log_rows=rows, num_accepted=accepted)
    exact = [
        Entries(*(x[0, row].double() for x in log[:-1])).fold(a["state"][slot], count)
        for row, slot, count in zip(rows.tolist(), slots.tolist(), accepted.tolist(), strict=True)
    ]
    flush_log(log, [a["state"]], log_rows=rows, slots=slots)
    assert max(map(relative_error, a["state"][slots], exact)) < LOG_ROUNDING
    assert not log.lengths.any()


@each_family
@pytest.mark.parametrize("tracks", [False, True])
@few_and_many(7)
@pytest.mark.gpu_smoke
def test_folding_a_step(sequences, tracks, family, device):
    op, a = with_scratch(family, (4,) * sequences, device, log_capacity=4)
    log, slots, rows = a["log"], a["slots"], ints(range(sequences), device)
    log.cursors.zero_()
    op(**a | {"log_rows": rows})
    pool = torch.cat([a["state"], a["state"]])
    last, tracked, track_slots = rows % 5 - 1, rows % 3 - 1, slots + len(a["state"])
    last[1], slots[3], track_slots[4], track_slots[5] = 2**31 - 1, 0, slots[4], 10**6
    before, exact = pool.clone(), {}
    for n, slot in enumerate(slots.tolist()):
        wanted = {int(track_slots[n]): int(tracked[n])} if tracks and n != 4 else {}
        for target, entry in (wanted | {slot: min(int(last[n]), 3)}).items():
            if slot > 0 and entry >= 0 and target < len(pool):
                entries = Entries(*(x[0, n].double() for x in log[:-1]))
                exact[target] = entries.fold(pool[slot], entry + 1)
    fold_step(log, [pool], slots, last, (track_slots, tracked) if tracks else None, null_slot=0)
    assert max(error_in_tolerances(pool[slot], state) for slot, state in exact.items()) <= 1
    pool[list(exact)] = before[list(exact)]
    assert torch.equal(pool.view(torch.int32), before.view(torch.int32))
    assert not log.lengths.any()


def test_a_bad_fold(device):
    a = DeltaCase().deferred(device)
    pools, slots = (a["log"], [a["state"]]), a["slots"]
    with pytest.raises(RuntimeError, match="log has 3 rows for 4 sequences"):
        fold_step(*pools, slots.repeat(2), slots.repeat(2))
    with pytest.raises(RuntimeError, match="track_slots and tracked go together"):
        fold_step(*pools, slots, slots, (slots, None))
