"""`ebbtide bench sglang`, as far as it goes without a GPU."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from ebbtide.bench import layers, runner
from ebbtide.bench.gpu import Gpu
from ebbtide.bench.peers import sglang_verify
from ebbtide.bench.suite import Contender, Mismatch
from ebbtide.bench.suites import sglang
from ebbtide.bench.suites.sglang import CASES, SUITE, Shape

CPU = Gpu("a CPU", (9, 0), "cpu", lambda graphs, rounds: dict.fromkeys(graphs, 10.0))
LOADS = [(family, *load) for family in CASES for load in ((1, 1), (4, 2))]


@pytest.fixture(autouse=True)
def _small_layers(monkeypatch):
    monkeypatch.setattr(layers, "BYTES_PER_GRAPH", 1)
    monkeypatch.setattr(Shape, "verified_layers", 2)
    for family, case in CASES.items():
        heads = {"groups" if family == "Mamba-2" else "key_heads": 1}
        monkeypatch.setitem(CASES, family, replace(case, **heads))


@pytest.mark.parametrize("load", [*LOADS, ("GDN", 20, 2), ("KDA", 20, 1)], ids=str)
def test_our_side_runs_and_sglangs_is_built(load):
    shape = Shape(*load)
    ours, theirs = sglang.contenders(shape)
    layer = SUITE.trial(shape, "cpu").draw(0)
    assert callable(theirs.build(layer))

    twins = [ours, theirs._replace(build=ours.build)]
    row = runner.measure(replace(SUITE, contenders=lambda shape: twins), shape, CPU, 1e9)
    assert (row["problems"], row["speed_up"], row["status"]) == ({}, {"SGLang": 1}, "ok")
    assert row["microseconds"]["ebbtide"] == (5 if shape.phase == "verify" else 10)
    assert bool(row["targets"]) == (shape.work != "Mamba-2 decode")
    assert SUITE.tables([row])[0].lines[0].cells[0] == f"{shape.work}, fp32 state"


@pytest.mark.parametrize("family", CASES)
def test_a_verify_has_to_commit_in_every_layer(family):
    shape = Shape(family, 4, 2)
    model = sglang_verify.Model(family, shape.draw("cpu", 0), 2)
    sglang_verify.ours(model)()
    assert torch.equal(model.states[0, 1:], model.states[1, 1:])

    def uncommitted(a):
        call, before = sglang.contenders(shape)[0].build(a), a["state"].clone()
        return lambda: (call(), a["state"].copy_(before))[0]

    with pytest.raises(Mismatch, match="its state"):
        SUITE.trial(shape, "cpu").check(Contender("SGLang", uncommitted))


def test_the_shapes_are_those_of_the_published_results():
    file = Path(__file__).parents[2] / "benchmarks/results/sglang.json"
    for shape, row in zip(SUITE.shapes, json.loads(file.read_text())["rows"], strict=True):
        assert (asdict(shape) | {"work": shape.work}).items() <= row.items()
