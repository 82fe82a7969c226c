"""`ebbtide bench attention`: its checks, targets and table."""

import pytest
from rich.console import Console

from ebbtide.bench import attention, timing
from ebbtide.bench.attention import contenders, measure, shapes
from ebbtide.bench.attention.contenders import FA3_BF16, FA3_FP8, XQA
from ebbtide.bench.attention.shapes import NEMOTRON_3, QWEN_27B, Shape

SMALL = Shape(2, 4, 128, 4, 2, 64)


def scaled(factor):
    return lambda a: lambda: contenders.ours(a)().mul_(factor)


def missing(a):
    raise ImportError("no such peer")


@pytest.fixture
def row_with(monkeypatch):
    """Measures SMALL on the CPU. Each contender takes 10 us, and a second setting 5."""
    monkeypatch.setattr(measure, "DEVICE", "cpu")

    def timed(calls):
        for each in calls.values():
            each[0]()
        return {name: 5.0 if "32" in name else 10.0 for name in calls}

    monkeypatch.setattr(timing, "microseconds_per_call", timed)

    def run(builders):
        monkeypatch.setattr(contenders, "builders", lambda prefill: builders)
        return measure.measure(SMALL, 1e12, True)

    return run


def test_peers_get_their_best_setting_and_bad_ones_are_left_out(row_with):
    builders = dict.fromkeys([("ebbtide", 0), (FA3_FP8, 0), (FA3_FP8, 32)], contenders.ours)
    row = row_with(builders | {(FA3_BF16, 0): scaled(1.1), (XQA, 0): missing})
    assert (row["speed_up"], row["error_ratio"], row["passed"]) == ({FA3_FP8: 0.5}, 1, True)
    console = Console(width=200, record=True)
    console.print(
        attention.render({"gpu": "H100", "ceiling_terabytes_per_second": 1, "rows": [row]})
    )
    text = console.export_text()
    assert "5.0 (0.50x)" in text
    assert "FA3 bf16 left out: its output differs" in text
    assert "XQA left out: ImportError: no such peer" in text


@pytest.mark.parametrize("factor", [1.02, 1.001], ids=["wrong", "less accurate than FA3"])
def test_our_errors_fail_the_row(factor, row_with):
    def ours(a):
        return lambda: contenders.ours(a | {"scale": factor / 8})

    assert not row_with({("ebbtide", 0): ours, (FA3_FP8, 0): contenders.ours})["passed"]


@pytest.mark.parametrize(
    ("shape", "floor", "expected"),
    [
        (Shape(64, 1, 8192, *QWEN_27B), 90, {XQA: (1.0, 1.08)}),
        (Shape(64, 1, 8192, *QWEN_27B), 97, {XQA: (0.98, 1.0)}),
        (Shape(64, 1, 8192, *NEMOTRON_3), 81, {XQA: (1.0, 1.11)}),
        (Shape(1, 1, 32_768, *QWEN_27B), 50, {XQA: (1.0, 1.3)}),
        (Shape(64, 4, 8192, *QWEN_27B), 50, {XQA: (1.0, 1.19)}),
        (Shape(1, 8192, 8192, *QWEN_27B), 1, {FA3_BF16: (1.15, 1.55)}),
        (SMALL, 1, {}),
    ],
)
def test_targets(shape, floor, expected):
    assert measure.target(shape, {FA3_FP8: 200, XQA: 100, measure.AS_DECODE: 80}, floor) == expected


def test_operations_count_the_keys_that_are_seen():
    assert Shape(1, 3, 5, 2, 1, 64).operations == 4 * (3 + 4 + 5) * 2 * 64
    assert len(set(shapes.TARGETED + shapes.REPORTED)) == len(shapes.TARGETED + shapes.REPORTED)
