"""`ebbtide bench prefill`: its checks, its peers' calls and its table."""

from dataclasses import replace

import pytest
from rich.console import Console

from ebbtide.bench import prefill, timing
from ebbtide.bench.prefill import contenders, layer, measure, shapes
from ebbtide.bench.prefill.contenders import FLASHINFER
from ebbtide.bench.prefill.shapes import Shape
from ebbtide.reference.delta import log_decay_of

SMALL = Shape("GDN", 2, 20, 1, 2)
OURS = {("ebbtide", ""): contenders.ours}


def missing(a):
    raise ImportError("no such peer")


def forgetful(a):
    """Gives the right output, and leaves the pool as it was."""
    return contenders.ours(a | {"state": a["state"].clone()})


@pytest.fixture
def row_with(monkeypatch):
    """Measures SMALL on the CPU, as a must of 1.2. A call takes 10 us, or its setting's number."""
    monkeypatch.setattr(measure, "DEVICE", "cpu")
    monkeypatch.setitem(shapes.TARGETS, SMALL, (1.2, 2.5))
    monkeypatch.setattr(layer, "around", lambda call, *_, is_peer: call)
    monkeypatch.setattr(timing, "host_microseconds", lambda call: 7.0)
    monkeypatch.setattr(
        timing,
        "microseconds_per_call",
        lambda calls: {x: float(x.partition(", ")[2] or 10) for x in calls},
    )

    def run(builders):
        monkeypatch.setattr(contenders, "builders", lambda work: builders)
        return measure.measure(SMALL, 1e12, True)

    return run


def shown(row):
    console = Console(width=200, record=True)
    console.print(prefill.render({"gpu": "H100", "ceiling_terabytes_per_second": 1, "rows": [row]}))
    return console.export_text()


@pytest.mark.parametrize(("fastest", "passed"), [("13", True), ("11", False)])
def test_the_peer_gets_its_best_setting_that_is_right(fastest, passed, row_with):
    settings = {"20": contenders.ours, fastest: contenders.ours, "30": contenders.ours}
    settings |= {"1": forgetful, "2": missing}
    row = row_with(OURS | {(FLASHINFER, name): build for name, build in settings.items()})
    assert (row["speed_up"], row["passed"]) == ({FLASHINFER: int(fastest) / 10}, passed)
    text = shown(row)
    assert "GDN 1/2, weak decay" in text
    assert f"{fastest}.0 (1.{fastest[1]}0x)" in text
    assert "FlashInfer, 1 left out: its result differs" in text
    assert "FlashInfer, 2 left out: ImportError: no such peer" in text


@pytest.mark.parametrize("agree", [True, False])
def test_whole_layers_are_timed_only_if_they_agree(agree, row_with, monkeypatch):
    def around(call, shape, a, is_peer):
        return lambda: call(v=-a["v"] if agree or is_peer else a["v"])

    monkeypatch.setattr(layer, "around", around)
    row = row_with(OURS | {(FLASHINFER, "13"): contenders.ours})
    assert row["passed"]
    assert ("10 / 10" in shown(row)) == agree
    assert ("the whole layer left out: ValueError: the two outputs differ" in shown(row)) != agree


def test_without_a_peer_a_target_is_unmeasured(row_with):
    row = row_with(OURS | {(FLASHINFER, "1"): missing})
    assert (row["status"], row["passed"]) == ("unmeasured", True)
    assert "unmeasured" in shown(row)


def test_our_wrong_state_fails_the_row(row_with):
    row = row_with({("ebbtide", ""): forgetful})
    assert not row["passed"]
    assert "ebbtide left out" in shown(row)


@pytest.mark.parametrize(
    ("work", "decay", "mean"),
    [
        ("GDN", "weak", -0.004),
        ("GDN", "strong", -2),
        ("KDA", "weak", -0.02),
        ("KDA", "strong", -4.2),
    ],
)
def test_the_decays_are_as_described(work, decay, mean):
    a = replace(SMALL, work=work, decay=decay).draw("cpu", 0)
    gate = {name: a[name] for name in ("A_log", "dt_bias", "lower_bound") if name in a}
    assert float(log_decay_of(a["g"].float(), **gate).mean()) == pytest.approx(mean, rel=0.1)


def test_traffic_is_the_bytes_of_the_arguments():
    a = replace(SMALL, work="KDA").draw("cpu", 0)
    moved = sum(a[name].nbytes for name in ("q", "k", "v", "g", "out")) + 2 * a["state"][1:].nbytes
    assert replace(SMALL, work="KDA").traffic == moved
