"""How `ebbtide bench` judges its timings, which are given here."""

import json
from importlib import import_module

import pytest
import torch
from typer.testing import CliRunner

from ebbtide_entry.command import app

command = import_module("ebbtide.bench")
measure = import_module("ebbtide.bench.measure")


@pytest.mark.parametrize(
    ("gpu", "peer", "problems", "status", "exit_code"),
    [
        ("H100", {"vLLM": 20.0}, {}, "ok", 0),
        ("H100", {"vLLM": 9.0}, {}, "failed", 1),
        ("H100", {}, {}, "unmeasured", 0),
        ("H100", {"vLLM": 20.0}, {"vLLM": "it raised"}, "unmeasured", 0),
        ("H100", {"vLLM": 20.0}, {"ebbtide": "it raised"}, "failed", 1),
        ("A100", {"vLLM": 9.0}, {}, "ok", 0),
    ],
)
def test_a_target_needs_its_peer(gpu, peer, problems, status, exit_code, monkeypatch):
    times = {"ebbtide": 10.0} | peer
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: gpu)
    monkeypatch.setattr(command, "why_no_kernels", lambda device: None)
    monkeypatch.setattr(measure, "draw", lambda shape, seed: {})
    monkeypatch.setattr(measure, "_check", lambda op, draw, builders: problems)
    monkeypatch.setattr(measure.contenders, "installed", lambda shape: dict.fromkeys(times, id))
    monkeypatch.setattr(measure.timing, "bandwidth_ceiling", lambda: 3e12)
    monkeypatch.setattr(measure.timing, "microseconds_per_call", lambda c: {n: times[n] for n in c})

    result = CliRunner().invoke(app, ["bench", "--quick", "--json"], catch_exceptions=False)
    assert result.exit_code == exit_code
    rows = json.loads(result.stdout)["rows"]
    assert [(row["status"], row["passed"]) for row in rows] == [(status, not exit_code)] * 6

    words = CliRunner().invoke(app, ["bench", "--quick"]).stdout.lower().split()
    assert {"ok", "failed", "unmeasured"} & set(words) == {status}
