"""The runner, with every suite on tiny shapes and with contenders that go wrong."""

import json
import pkgutil
from dataclasses import replace

import pytest
import torch
import typer
from bench_fakes import TINY, TinyMamba, cpu, invoke, invoke_with_times, measure

from ebbtide import selective_state_update
from ebbtide.bench import gpu, runner, suite, suites
from ebbtide.bench.layers import calling
from ebbtide.bench.suite import Contender
from ebbtide.bench.suites import (
    attention,
    deferred,
    kda,
    mamba,
    mamba_deferred,
    olmo,
    prefill,
    step,
)
from ebbtide_entry import bench

pytestmark = pytest.mark.usefixtures("two_layers")


def test_every_suite_has_a_command_and_is_tested():
    modules = {module.name for module in pkgutil.iter_modules(suites.__path__)}
    commands = {name.replace("-", "_") for name in typer.main.get_command(bench.app).commands}
    assert modules == commands - {"engine"} | {"step"}
    assert modules == {*TINY, "sglang"}  # SGLang's suite is tested with its adapter.


@pytest.mark.parametrize("name", TINY)
def test_every_suite_runs_from_its_command(name, without_peers):
    """The real peers can't be imported, and our op enters again as one."""
    real = suite.load(name).contenders

    def contenders(shape):
        ours, *others = real(shape)
        return [ours, *others, Contender("Twin", ours.build)]

    changes = {"on": cpu({"Twin": 15.0}), "shapes": TINY[name], "contenders": contenders}
    result = invoke(name, "--json", **changes)
    report = json.loads(result.stdout)
    assert (result.exit_code, len(report["rows"])) == (0, len(TINY[name]))
    for shape, row in zip(TINY[name], report["rows"], strict=True):
        assert row["speed_up"] == {"Twin": 1.5}
        assert 0 < row["errors"]["ebbtide"] == row["errors"]["Twin"] < 0.05
        seconds = row["microseconds"]["ebbtide"] / 1e6
        assert row["share_of_ceiling"] == pytest.approx(shape.traffic / seconds / 1e9, abs=1e-3)
        assert list(row["problems"]) == [x.label for x in real(shape) if not x.is_ours]
        assert all(why.startswith("ModuleNotFoundError") for why in row["problems"].values())
        assert f"{shape.tokens} tokens, batch {shape.batch}: ebbtide" in result.stderr

    shown = invoke(name, **changes | {"shapes": TINY[name][:1]}).stdout
    assert "(1.50x)" in shown
    assert "left out: ModuleNotFoundError" in shown


def raises(a):
    raise RuntimeError("not this shape")


skips_the_state = calling(selective_state_update, disable_state_update=True)


@pytest.mark.parametrize(
    ("name", "build", "passed"),
    [
        ("vLLM", raises, True),
        ("vLLM", skips_the_state, True),
        ("ebbtide vertical", raises, True),
        ("ebbtide vertical", skips_the_state, False),
        ("ebbtide", raises, False),
        ("ebbtide", skips_the_state, False),
    ],
)
def test_a_failing_contender_leaves_the_others(name, build, passed):
    builders = {x.name: mamba.CONTENDERS[0].build for x in mamba.CONTENDERS} | {name: build}
    row = measure(mamba.SUITE, TinyMamba(4, 2), [Contender(*x) for x in builders.items()])
    assert list(row["problems"]) == [name]
    assert set(row["microseconds"]) == set(builders) - {name}
    assert row["passed"] == passed


def test_a_peer_gets_its_fastest_setting_that_is_right():
    ours = mamba.CONTENDERS[0]
    settings = {20: ours.build, 13: ours.build, 30: ours.build, 1: skips_the_state, 2: raises}
    peers = [Contender("vLLM", build, str(time)) for time, build in settings.items()]
    row = measure(mamba.SUITE, TinyMamba(4, 2), [ours, *peers], {f"vLLM, {x}": x for x in settings})
    assert row["speed_up"] == {"vLLM": 1.3}
    assert row["settings"] == {"ebbtide": 10, "vLLM, 20": 20, "vLLM, 13": 13, "vLLM, 30": 30}
    assert row["problems"] == {
        "vLLM, 1": "its state differs from the float64 reference",
        "vLLM, 2": "RuntimeError: not this shape",
    }


def test_running_out_of_memory_stops_the_command():
    def exhausts(a):
        raise torch.OutOfMemoryError

    contenders = [mamba.CONTENDERS[0], Contender("vLLM", exhausts)]
    result = invoke("mamba", on=cpu(), shapes=TINY["mamba"], contenders=lambda shape: contenders)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "about 24 GiB" in result.stderr


@pytest.mark.parametrize("name", TINY)
def test_a_report_is_shown_when_every_contender_fails(name):
    result = invoke_with_times(name, {}, "--quick")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert "No peer could be timed" in result.stdout
    assert "ebbtide left out: RuntimeError: [/it] refused" in result.stdout


@pytest.mark.parametrize(
    ("capability", "has_targets"), [((9, 0), True), ((8, 9), False), ((10, 0), False)]
)
def test_targets_apply_on_any_hopper_gpu(capability, has_targets, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA GH200")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(gpu, "unsupported_device_reason", lambda device: None)
    assert gpu.find_gpu().has_targets == has_targets


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "shape", "timed"),
    [
        (step, step.Shape("layer", 32, "float32", 4, 1), {"vLLM"}),
        (deferred, deferred.Shape(1, 4), {"vLLM", "ReplaySSM"}),
        (deferred, deferred.Shape(4, 4), {"vLLM", "ReplaySSM"}),
        (kda, kda.Shape(1, 16, 12), {"GLM, Triton", "Kimi-K3, Triton", "Kimi-K3, fused"}),
        (kda, kda.Shape(4, 16, 8), {"GLM, Triton", "Kimi-K3, Triton", "RecoverSSM"}),
        (kda, kda.Shape(1, 8, 8, projects_g=True), {"GLM, specialised"}),
        (kda, kda.Shape(4, 8, 8, projects_g=True), {"GLM, specialised"}),
        (olmo, olmo.Shape(1, 4), {"vLLM"}),
        (mamba, mamba.Shape(1, 4), {"ebbtide simple", "vLLM"}),
        (mamba, mamba.Shape(4, 4, heads=96, dim=80), {"ebbtide simple", "vLLM"}),
        (mamba_deferred, mamba_deferred.Shape(1, 4), {"vLLM", "ReplaySSM"}),
        (mamba_deferred, mamba_deferred.Shape(4, 4), {"vLLM", "ReplaySSM"}),
        (attention, attention.Shape(2, 4, 1024, 32, 8, 128), {"FA3", "FA4"}),
        (prefill, prefill.Shape("KDA", 1, 512, 32, 32), {"FlashKDA"}),
        (
            prefill,
            prefill.Shape(prefill.KDA_LAYER, 2, 512, 12, 12),
            {"FlashKDA, as in GLM", "FlashKDA, as in Kimi-K3"},
        ),
    ],
    ids=lambda x: str(x) if hasattr(x, "work") else "",
)
def test_the_contenders_are_timed_on_a_gpu(module, shape, timed, monkeypatch):
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    found = gpu.find_gpu()
    if module in (attention, kda, prefill) and not found.has_targets:
        pytest.skip("these peers need Hopper")
    row = runner.measure(replace(module.SUITE, targets=lambda outcome: []), shape, found, 3e12)
    assert row["passed"], row["problems"]
    assert timed <= {*row["microseconds"], *row["settings"]}, row["problems"]
