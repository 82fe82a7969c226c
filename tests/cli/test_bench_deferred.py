"""`ebbtide bench deferred`: its workload and check on tiny layers, and how it judges timings."""

import json
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from typer.testing import CliRunner

from ebbtide import fused_delta_step
from ebbtide.bench import timing
from ebbtide.bench.deferred import GDN, contenders, measure, replayssm, rings, shapes
from ebbtide.bench.deferred.check import DeltaReference
from ebbtide.bench.deferred.shapes import Shape
from ebbtide.bench.deferred.workload import STEPS, Stack, Workload
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide_entry.command import app

command = import_module("ebbtide.bench")


class Tiny(Shape):
    layers = 2

    def case(self):
        return replace(super().case(), key_heads=1, key_dim=32, value_dim=32)


def fused(work, lag=1):
    """A peer with vLLM's contract that runs anywhere."""
    layer = work.draw(DeltaCase.step, 1)[0]
    return Stack(
        [layer], lambda i: fused_delta_step(**layer | {"num_accepted": work.accepted(i - lag)})
    )


def test_the_shapes():
    every = shapes.all_shapes()
    assert len(set(every)) == len(every) == 26
    assert set(shapes.quick_shapes()) < set(every)
    for shape in every:
        assert shape.layers % shapes.GROUP_LAYERS == 0
        assert shape.layers * shape.state_bytes >= shapes.BYTES_PER_STEP
        assert shape.targets["vLLM"][0] >= 1


@pytest.mark.parametrize("batch", [1, 128])
@pytest.mark.parametrize(("tokens", "mean"), [(2, 1.4), (4, 2.8), (8, 5.6)])
def test_acceptance(tokens, mean, batch):
    counts = Workload(Shape(tokens, batch), "cpu").counts
    assert counts.float().mean() == pytest.approx(mean, abs=0.01)
    assert 1 <= counts.min() < counts.max() <= tokens
    assert batch == 1 or (counts != counts[:, :1]).any(1).all()
    assert torch.equal(counts, Workload(Shape(tokens, batch), "cpu").counts)


@pytest.mark.parametrize(
    "shape", [Tiny(1, 1), Tiny(1, 5, "bfloat16"), Tiny(2, 1), Tiny(4, 5), Tiny(8, 2)], ids=str
)
def test_the_check_passes_a_write_back_in_every_layer(shape, device):
    work = Workload(shape, device)
    reference, stack = DeltaReference(work), contenders.installed(shape)["ebbtide"](work)
    first = stack.layers[0]
    before = first["state"][first["slots"]]

    def step(index):
        if index == -1:
            assert (first["state"][first["slots"]] != before).flatten(1).any(1).all()
        return stack.step(index)

    assert reference.error_of(stack._replace(step=step)) < measure.OUR_ERROR
    # A peer rounds a 16-bit state at every step, and those errors add up.
    limit = measure.OUR_ERROR if shape.state == "float32" else measure.PEER_ERROR
    assert reference.error_of(fused(work)) < limit


def test_the_check_notices_a_lost_write_back():
    work = Workload(Tiny(4, 1), "cpu")
    stack = contenders.installed(work.shape)["ebbtide"](work)

    def step(index):
        state = stack.layers[-1]["state"]
        before, out = state.clone(), stack.step(index)
        state.copy_(before)
        return out

    assert DeltaReference(work).error_of(stack._replace(step=step)) > measure.PEER_ERROR


def test_replayssm_keeps_its_rings_in_the_pages():
    pytest.importorskip("vllm")
    work = Workload(Tiny(1, 3), "cpu")
    layout = replayssm._rings(work.shape.case(), 16)
    layer = rings.draw(work, DeltaCase.step, layout)[0]
    pools = {name: layer[name][1:].clone() for name in ("state", "conv_state")}
    assert all(pool.count_nonzero() == pool.numel() for pool in pools.values())
    views = {name: layer[name] for name in layout}
    assert {name: (view.shape, view.dtype) for name, view in views.items()} == {
        "d_cache": ((4, 2, 16, 32), torch.float32),
        "k_cache": ((4, 1, 16, 32), torch.float32),
        "g_cache": ((4, 2, 16), torch.float32),
    }
    for view in views.values():
        assert not view.any()
        view.fill_(1)
    assert all(torch.equal(layer[name][1:], pool) for name, pool in pools.items())


def test_a_failing_peer_leaves_the_others(monkeypatch):
    def spoiled(work):
        stack = fused(work)
        return stack._replace(step=lambda i: stack.step(i) * (torch.nan if i == -2 else 1))

    builders = contenders.installed(Tiny(4, 2)) | {
        "vLLM": lambda work: fused(work)._replace(timed_steps=4),
        "raises": lambda work: 1 / 0,
        "lags": lambda work: fused(work, lag=2),
        "NaN": spoiled,
    }
    monkeypatch.setattr(measure, "DEVICE", "cpu")
    monkeypatch.setattr(timing, "capture", lambda calls: len([call() for call in calls]))
    monkeypatch.setattr(timing, "microseconds_per_replay", lambda steps, rounds: steps)
    family = GDN._replace(contenders=lambda shape: builders)
    row = measure.measure(family, Tiny(4, 2), 1e12, hold_to_targets=True)
    assert list(row["problems"]) == ["raises", "lags", "NaN"]
    assert row["steps"] == {"ebbtide": STEPS, "vLLM": 4}
    assert row["microseconds"] == {"ebbtide": 0.5, "vLLM": 1}
    assert row["share_of_ceiling"] == round(2 * 2 * 32 * 32 * 4 / 0.5e-6 / 1e12, 3)


@pytest.mark.parametrize(
    ("gpu", "times", "statuses"),
    [
        ("H100", {"ebbtide": 100, "vLLM": 300, "ReplaySSM": 105}, "ok ok ok ok"),
        ("H100", {"ebbtide": 100, "vLLM": 299.9, "ReplaySSM": 105}, "ok ok ok failed"),
        ("H100", {"ebbtide": 100, "vLLM": 300, "ReplaySSM": 104.9}, "ok failed ok ok"),
        ("H100", {"ebbtide": 100, "vLLM": 300}, "ok unmeasured ok ok"),
        ("H100", {"ebbtide": 100, "vLLM": 120}, "ok failed ok failed"),
        ("H100", {"ebbtide": 100, "vLLM": 119.9}, "failed failed failed failed"),
        ("A100", {"ebbtide": 100, "vLLM": 50}, "ok ok ok ok"),
        ("A100", {"vLLM": 50}, "failed failed failed failed"),
    ],
)
def test_each_must(gpu, times, statuses, monkeypatch):
    problems = {name: "it raised" for name in ("ebbtide", "ReplaySSM") if name not in times}
    monkeypatch.setattr(command, "require_gpu", lambda: gpu)
    monkeypatch.setattr(timing, "bandwidth_ceiling", lambda: 3e12)
    monkeypatch.setattr(measure, "DEVICE", "cpu")
    monkeypatch.setattr(measure, "_build_and_check", lambda family, work: ({}, {}, problems))
    monkeypatch.setattr(measure, "_microseconds_per_layer_and_step", lambda stacks: dict(times))

    result = CliRunner().invoke(app, ["bench", "deferred", "--quick", "--json"])
    assert [row["status"] for row in json.loads(result.stdout)["rows"]] == statuses.split()
    assert result.exit_code == ("failed" in statuses)
    shown = CliRunner().invoke(app, ["bench", "deferred", "--quick"]).stdout.lower().split()
    assert {"ok", "failed", "unmeasured"} & set(shown) == set(statuses.split())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4])
def test_every_contender_is_timed(tokens):
    shape = Shape(tokens, 4)
    row = measure.measure(GDN, shape, 3e12, hold_to_targets=False)
    assert not row["problems"]
    assert list(row["microseconds"]) == list(contenders.installed(shape))
