"""`ebbtide bench mamba-deferred`: its contenders on tiny layers, and how it judges timings."""

import json
import runpy
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from ebbtide.bench import timing
from ebbtide.bench.deferred import measure
from ebbtide.bench.deferred.shapes import BYTES_PER_STEP
from ebbtide.bench.deferred.workload import Workload
from ebbtide.bench.mamba_deferred import MAMBA, contenders, replayssm, shapes
from ebbtide.bench.mamba_deferred.check import MambaReference
from ebbtide.bench.mamba_deferred.shapes import Shape
from ebbtide_entry.command import app

command = import_module("ebbtide.bench")


class Tiny(Shape):
    layers = 2

    def case(self):
        return replace(super().case(), groups=1, group=2, dim=16, dstate=32)


class Interpreted(Tiny):
    def case(self):
        return replace(
            super().case(), dtype=torch.float16
        )  # the interpreter has no bf16 arithmetic


def error_and_write_backs(name, shape, device="cpu"):
    """The check's error, and whether every sequence wrote its state back before the last step."""
    work = Workload(shape, device)
    stack, written = contenders.builders(shape)[name](work), []
    first = stack.layers[0]
    before = first["state"][first["slots"]]

    def step(index):
        written.append((first["state"][first["slots"]] != before).flatten(1).any(1).all())
        return stack.step(index)

    return MambaReference(work).error_of(stack._replace(step=step)), written[-1]


def test_the_shapes():
    every, quick = shapes.all_shapes(), shapes.quick_shapes()
    assert len(set(every)) == len(every) == 18
    assert [(shape.heads, shape.tokens) for shape in quick] == [(64, 1), (64, 4), (96, 1), (96, 4)]
    assert all(shape.layers * shape.state_bytes >= BYTES_PER_STEP for shape in every)


@pytest.mark.parametrize("shape", [Tiny(1, 1), Tiny(1, 5, "bfloat16"), Tiny(4, 5)], ids=str)
def test_our_step_passes_the_check(shape, device):
    error, written = error_and_write_backs("ebbtide", shape, device)
    assert error < measure.OUR_ERROR
    assert written


@pytest.mark.parametrize("name", ["vLLM", "ReplaySSM"])
@pytest.mark.parametrize(
    "shape", [Interpreted(1, 2), Interpreted(4, 1), Interpreted(4, 2)], ids=str
)
def test_vllms_kernels_pass_the_check(name, shape, interpreted_vllm):
    error, written = error_and_write_backs(name, shape)
    assert error < measure.PEER_ERROR / 8  # fp16 is that much finer than bf16
    assert written


def test_the_check_notices_rings_that_are_not_committed(interpreted_vllm, monkeypatch):
    monkeypatch.setattr(replayssm._Trackers, "commit", lambda self, num_accepted: None)
    assert error_and_write_backs("ReplaySSM", Interpreted(4, 1))[0] > measure.PEER_ERROR


def test_the_check_notices_a_lost_write_back():
    work = Workload(Tiny(4, 1), "cpu")
    stack = contenders.builders(work.shape)["ebbtide"](work)

    def step(index):
        state = stack.layers[-1]["state"]
        before, out = state.clone(), stack.step(index)
        state.copy_(before)
        return out

    assert MambaReference(work).error_of(stack._replace(step=step)) > measure.PEER_ERROR


@pytest.mark.parametrize("tokens", [1, 4])
def test_missing_peers_are_reported(tokens, monkeypatch):
    for name in {"vllm", *(name for name in sys.modules if name.startswith("vllm."))}:
        monkeypatch.setitem(sys.modules, name, None)
    stacks, _, problems = measure._build_and_check(MAMBA, Workload(Tiny(tokens, 1), "cpu"))
    assert (list(stacks), list(problems)) == (["ebbtide"], ["vLLM", "ReplaySSM"])
    assert all(problem.startswith("ModuleNotFoundError") for problem in problems.values())


def invoke(times, monkeypatch, *options):
    monkeypatch.setattr(command, "require_gpu", lambda: "H100")
    monkeypatch.setattr(timing, "bandwidth_ceiling", lambda: 3e12)
    monkeypatch.setattr(measure, "DEVICE", "cpu")
    monkeypatch.setattr(measure, "_build_and_check", lambda family, work: ({}, {}, {}))
    monkeypatch.setattr(
        measure, "_microseconds_per_layer_and_step", lambda stacks: {"ebbtide": 100} | times
    )
    return CliRunner().invoke(app, ["bench", "mamba-deferred", *options], catch_exceptions=False)


@pytest.mark.parametrize(
    ("times", "decode", "verify"),
    [
        ({"vLLM": 300, "ReplaySSM": 180}, "ok", "ok"),
        ({"vLLM": 299.9, "ReplaySSM": 180}, "ok", "failed"),
        ({"vLLM": 300, "ReplaySSM": 179.9}, "ok", "failed"),
        ({"vLLM": 170, "ReplaySSM": 100}, "ok", "failed"),
        ({"vLLM": 169.9, "ReplaySSM": 100}, "failed", "failed"),
        ({"vLLM": 170, "ReplaySSM": 99.9}, "failed", "failed"),
        ({"vLLM": 300}, "unmeasured", "unmeasured"),
    ],
)
def test_each_must(times, decode, verify, monkeypatch):
    result = invoke(times, monkeypatch, "--quick", "--json")
    assert [row["status"] for row in json.loads(result.stdout)["rows"]] == [decode, verify] * 2
    assert result.exit_code == ("failed" in (decode, verify))
    assert "96x80x128, fp32" in invoke(times, monkeypatch, "--quick").stdout


def test_the_page_gains_the_tables(monkeypatch):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/write_docs.py"))
    reports = script["load"]()
    result = invoke({"vLLM": 300, "ReplaySSM": 150}, monkeypatch, "--json")
    reports["mamba_deferred"] = json.loads(result.stdout)
    reports["mamba_engine"] = reports["engine"] | {"shape": "another"}
    page = script["page"](reports)
    assert "| 64x64x256, fp32 state | 4 | 128 | 100.0 | 300.0 (**3.00x**) | 150.0 (" in page
    assert "| 3 / 4.2 (vLLM); 1.8 / 2.6 (ReplaySSM), missed |" in page
    assert "The same for the another shape" in page
    assert "<!-- if" not in page


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4])
def test_every_contender_is_timed(tokens):
    row = measure.measure(MAMBA, Shape(tokens, 4), 3e12, hold_to_targets=False)
    assert not row["problems"]
    assert list(row["microseconds"]) == ["ebbtide", "vLLM", "ReplaySSM"]
