"""`ebbtide bench mamba`: its contenders on tiny layers, and how it judges timings."""

import json
import runpy
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from ebbtide import selective_state_update
from ebbtide.bench import timing
from ebbtide.bench.mamba import contenders, measure, shapes, vllm_kernel
from ebbtide.bench.mamba.shapes import Shape
from ebbtide.bench.shapes import state_bytes
from ebbtide_entry.command import app

command = import_module("ebbtide.bench")
OURS = ["ebbtide", *contenders.ALGORITHMS]


class Tiny(Shape):
    def case(self):
        # Triton's interpreter has no bf16 arithmetic.
        return replace(super().case(), groups=2, group=3, dim=8, dstate=16, dtype=torch.float16)


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(measure, "DEVICE", "cpu")
    monkeypatch.setattr(timing, "microseconds_per_call", lambda calls: dict.fromkeys(calls, 2.0))


def test_the_shapes():
    every, quick = shapes.all_shapes(), shapes.quick_shapes()
    assert len(set(every)) == len(every) == 30
    assert len(quick) == 10
    assert {shape.case().group for shape in quick} == {8, 12}
    assert state_bytes(Shape(4, 128, "float32", 96, 80).case()) == 128 * 96 * 80 * 128 * 4


@pytest.mark.parametrize("shape", [Tiny(1, 1), Tiny(1, 3), Tiny(4, 1), Tiny(4, 3)], ids=str)
def test_vllm_does_the_same_work(shape, on_cpu, interpreted_vllm, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    row = measure.measure(shape, 1e9, hold_to_target=False)
    assert list(row["microseconds"]) == [*OURS, "vLLM"]
    assert list(row["problems"]) == ["FlashInfer"]
    assert row["share_of_ceiling"] == round(state_bytes(shape.case()) * (1 + shape.tokens) / 2e3, 3)


def test_vllm_is_tuned_once_and_on_copies(on_cpu, interpreted_vllm, monkeypatch):
    from vllm.model_executor.layers.mamba.ops import mamba_ssm

    timed, launches, update = [], [], vllm_kernel._update

    def times(calls):
        timed.append(calls)
        return dict.fromkeys(calls, 2.0) | {"(8, 2)": 1.0}

    def watched(arguments):
        launches.append(mamba_ssm.try_get_optimal_ssm_config(8, 16, 1, 6, "float32", False))
        return update(arguments)

    monkeypatch.setattr(timing, "microseconds_per_call", times)
    monkeypatch.setattr(vllm_kernel, "_update", watched)
    monkeypatch.setattr(vllm_kernel, "is_tuned", lambda state: False)
    monkeypatch.setattr(vllm_kernel, "_fastest", {})
    for _ in range(2):
        assert "vLLM" in measure.measure(Tiny(1, 1), 1e9, hold_to_target=False)["speed_up"]
    assert launches == [*vllm_kernel.LAUNCHES, (8, 2), (8, 2)]
    assert sum("(8, 2)" in calls for calls in timed) == 1


@pytest.mark.parametrize(
    "shape", [Shape(1, 2), Shape(4, 1), Shape(4, 2, heads=96, dim=80)], ids=str
)
def test_flashinfer_gets_what_its_binding_demands(shape, on_cpu, monkeypatch):
    pytest.importorskip("flashinfer")
    module, calls = import_module("flashinfer.mamba.selective_state_update"), []

    def built_for(device, *options, **rounding):
        return SimpleNamespace(selective_state_update=lambda *a: calls.append((options, a)))

    monkeypatch.setattr(module, "get_selective_state_update_module", built_for)
    arguments = measure.draw(shape, 0)
    assert contenders.builders()["FlashInfer"](arguments)() is arguments["out"]
    [(options, (state, x, dt, A, B, C, D, _, dt_bias, *_))] = calls
    assert options[5:8] == (shape.dim, shape.dstate, shape.tokens)
    assert dt.dtype == D.dtype == dt_bias.dtype
    assert (A.stride(), D.stride(), dt_bias.stride()) == ((1, 0, 0), (1, 0), (1, 0))
    assert (x.stride()[1:], dt.stride()[1:]) == ((shape.dim, 1), (1, 0))
    assert B.stride()[1:] == C.stride()[1:] == (shape.dstate, 1)
    assert state[0].is_contiguous()
    assert arguments["out"].is_contiguous()
    for tensor in (state, x, B, C):  # for TMA
        assert tensor.storage_offset() * tensor.itemsize % 128 == 0
        assert tensor.stride(0) * tensor.itemsize % 16 == 0


@pytest.mark.parametrize(
    ("name", "fault", "passed"),
    [
        ("vLLM", "raises", True),
        ("vLLM", "skips the state", True),
        ("ebbtide vertical", "raises", True),
        ("ebbtide vertical", "skips the state", False),
        ("ebbtide", "raises", False),
        ("ebbtide", "skips the state", False),
    ],
)
def test_a_failing_contender_leaves_the_others(name, fault, passed, on_cpu, monkeypatch):
    def faulty(a):
        if fault == "raises":
            raise RuntimeError("not this shape")
        return lambda: selective_state_update(**a | {"disable_state_update": True})

    sound = dict.fromkeys(contenders.builders(), contenders.builders()["ebbtide"])
    monkeypatch.setattr(contenders, "builders", lambda: sound | {name: faulty})
    row = measure.measure(Tiny(4, 2), 1e9, hold_to_target=True)
    assert list(row["problems"]) == [name]
    assert set(row["microseconds"]) == set(sound) - {name}
    assert row["passed"] == passed


def invoke(times, monkeypatch, *options, gpu="H100"):
    problems = {peer: "it refused" for peer in contenders.PEERS if peer not in times}
    times = dict.fromkeys(OURS, 100) | {"ebbtide vertical": 123.4} | times
    monkeypatch.setattr(command, "require_gpu", lambda: gpu)
    monkeypatch.setattr(timing, "bandwidth_ceiling", lambda: 3e12)
    monkeypatch.setattr(measure, "check_and_time", lambda *arguments: (times, problems))
    return CliRunner().invoke(app, ["bench", "mamba", *options], catch_exceptions=False)


@pytest.mark.parametrize(
    ("gpu", "times", "peer", "statuses"),
    [
        ("H100", {"vLLM": 110.1, "FlashInfer": 120}, "vLLM", "ok ok ok ok ok"),
        ("H100", {"vLLM": 120, "FlashInfer": 109.9}, "FlashInfer", "ok ok failed ok ok"),
        ("H100", {"vLLM": 100}, "vLLM", "ok ok failed ok ok"),
        ("H100", {"vLLM": 99.9, "FlashInfer": 200}, "vLLM", "failed " * 5),
        ("H100", {"FlashInfer": 111}, "FlashInfer", "ok " * 5),
        ("H100", {}, "vLLM", "unmeasured " * 5),
        ("A100", {"vLLM": 50}, "vLLM", "ok " * 5),
    ],
)
def test_each_must_is_against_the_faster_peer(gpu, times, peer, statuses, monkeypatch):
    result = invoke(times, monkeypatch, "--quick", "--json", gpu=gpu)
    rows = json.loads(result.stdout)["rows"]
    assert [row["status"] for row in rows] == statuses.split() * 2
    assert {target["peer"] for row in rows for target in row["targets"]} == {peer}
    assert result.exit_code == ("failed" in statuses)


def test_other_shapes_are_only_reported(monkeypatch):
    rows = json.loads(invoke({"vLLM": 50}, monkeypatch, "--json").stdout)["rows"]
    assert [row["passed"] for row in rows].count(False) == len(shapes.quick_shapes())


def test_the_tables(monkeypatch):
    result = invoke({"vLLM": 120}, monkeypatch, "--quick")
    for text in (
        "96x80x128, fp32",
        "(1.20x)",
        "vertical",
        "123.4",
        "FlashInfer left out: it refused",
    ):
        assert text in result.stdout
    assert "4 tokens, batch 128: ebbtide 100.0" in result.stderr


@pytest.mark.parametrize("options", [[], ["--quick"]])
def test_the_page_gains_the_tables_only_with_a_report(options, monkeypatch):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/write_docs.py"))
    reports = {name: report for name, report in script["load"]().items() if "mamba" not in name}
    del reports["sglang"]  # it has rows for Mamba-2 too
    assert "amba" not in script["page"](reports)

    reports["mamba"] = json.loads(invoke({"vLLM": 105}, monkeypatch, "--json", *options).stdout)
    page = script["page"](reports)
    assert "| 96x80x128, fp32 state | 4 | 1 | 100.0 | 105.0 (**1.05x**) |" in page
    assert "| 1.1 / 1.4, missed |" in page
    assert "| 96x80x128, fp32 state | 4 | 1 | 100.0 | 100.0 | 123.4 | 100.0 |" in page
    assert "mamba-deferred" not in page


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [Shape(1, 4), Shape(4, 4, heads=96, dim=80)], ids=str)
def test_every_contender_is_timed(shape, monkeypatch):
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    row = measure.measure(shape, 3e12, hold_to_target=False)
    assert row["passed"]
    assert {"ebbtide", "ebbtide simple", "vLLM"} <= set(row["microseconds"])
