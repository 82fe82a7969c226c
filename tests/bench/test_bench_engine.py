"""`ebbtide bench engine`'s report, errors and exit codes, with each engine's run given."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from ebbtide.bench import gpu as gpus
from ebbtide.bench.engine import comparison, model_shapes, tables, tuning
from ebbtide.bench.engine.records import Contender, Figure, Job, Run, Scenario, Workload
from ebbtide.bench.suites.mamba import Shape
from ebbtide.harness import child
from ebbtide.harness.probe import Profile
from ebbtide_entry.command import app

CAPABILITIES = {"H100": (9, 0), "H20": (9, 0), "A100": (8, 0), "B200": (10, 0)}
QWEN = str(Path(__file__).parents[2] / "integration/models/qwen3_5")


def invoke(*arguments):
    return CliRunner().invoke(app, ["bench", "engine", *arguments], catch_exceptions=False)


def a_run(seconds=1.0, fit=100.0, kernel="theirs", alone=0.4, prompts=0.3, host=900.0):
    microseconds = {f"gemm{n}": float(n) for n in range(12)} | {kernel: 100.0}
    profile = Profile(dict.fromkeys(microseconds, 3), microseconds)
    timed = {Figure.SPEED: [seconds / 2, 9.0, seconds]}
    timed |= {Figure.ONE_REQUEST: [alone], Figure.PROMPTS: [prompts]}
    return Run(30.0, timed, {Figure.HOST: host}, fit, 900, 528, profile, [])


def ours(seconds=0.5, fit=300.0, **others):
    return a_run(seconds, fit, "ebbtide::step", **others)


@pytest.fixture
def engines(monkeypatch):
    """Maps a scenario and contender to its outcome. `jobs` lists what was asked."""
    given = {"plain ebbtide": ours(), "mtp ebbtide": ours(), "jobs": [], "gpu": "H100"}

    def run(work, job, announce):
        assert Path(job.model, "config.json").exists()
        if work is tuning.write_settings:
            return None
        announce("starting")
        given["jobs"].append(job)
        outcome = given.get(f"{job.scenario} {job.contender}", a_run())
        if isinstance(outcome, Exception):
            raise outcome
        return replace(outcome, seconds={x: outcome.seconds[x] for x in job.workloads})

    monkeypatch.setattr(child, "run", run)
    monkeypatch.setattr(
        gpus, "find_gpu", lambda: gpus.Gpu(given["gpu"], CAPABILITIES[given["gpu"]])
    )
    return given


def not_ok(report):
    rows = [row for row in report["ratios"] if row["status"] != "ok"]
    return {f"{row['scenario']} {row['figure']} {row['peer']}": row["status"] for row in rows}


def test_the_report(engines):
    result = invoke("--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["targets_held"]) == (0, True)
    assert {scenario: list(runs) for scenario, runs in report["runs"].items()} == {
        "plain": ["ebbtide", "vLLM", "ReplaySSM"],
        "mtp": ["ebbtide", "vLLM", "ReplaySSM"],
    }
    run = report["runs"]["mtp"]["ebbtide"]
    assert run["tokens_per_second"] == 128 * 64 / 0.5
    assert run["kernel_microseconds"] == 166
    assert len(run["top_kernels"]) == 10
    assert run["top_kernels"][0] == {"name": "ebbtide::step", "launches": 3, "microseconds": 100}
    assert run["one_request_tokens_per_second"] == 64 / 0.4
    assert run["prompt_tokens_per_second"] == 16 * 960 / 0.3
    assert [row["ratio"] for row in report["ratios"]] == [2, 2, *[1] * 6, 3, 3] * 2
    assert "16,384" in invoke().stdout


@pytest.mark.parametrize(
    ("name", "missing", "meeting", "target"),
    [
        ("plain vLLM", a_run(0.639), a_run(0.641), "plain tokens_per_second vLLM"),
        ("plain ReplaySSM", a_run(0.549), a_run(0.551), "plain tokens_per_second ReplaySSM"),
        ("mtp vLLM", a_run(0.639), a_run(0.641), "mtp tokens_per_second vLLM"),
        ("mtp ReplaySSM", a_run(0.564), a_run(0.566), "mtp tokens_per_second ReplaySSM"),
        ("mtp ebbtide", ours(alone=0.405), ours(alone=0.404), f"mtp {Figure.ONE_REQUEST} vLLM"),
        ("plain ebbtide", ours(prompts=0.304), ours(prompts=0.303), f"plain {Figure.PROMPTS} vLLM"),
        ("plain ebbtide", ours(host=901), ours(host=899), "plain host_microseconds vLLM"),
        ("mtp ebbtide", ours(fit=159), ours(fit=160), "mtp requests_that_fit vLLM"),
    ],
)
def test_each_must(name, missing, meeting, target, engines):
    engines[name] = meeting
    assert invoke().exit_code == 0
    engines[name] = missing
    result = invoke("--json")
    assert result.exit_code == 1
    assert not_ok(json.loads(result.stdout)) == {target: "failed"}


@pytest.mark.parametrize(
    ("vllm", "replayssm", "prompts", "missed"),
    [
        (0.776, 0.651, 0.331, []),
        (0.774, 0.651, 0.331, ["mtp tokens_per_second vLLM"]),
        (0.776, 0.649, 0.331, ["mtp tokens_per_second ReplaySSM"]),
        (0.776, 0.651, 0.329, [f"mtp {Figure.PROMPTS} vLLM"]),
    ],
)
def test_nemotron_has_its_own_musts(vllm, replayssm, prompts, missed, engines):
    engines |= {"mtp vLLM": a_run(vllm, prompts=prompts), "mtp ReplaySSM": a_run(replayssm)}
    engines |= {"plain ebbtide": ours(seconds=2), "mtp ebbtide": ours(fit=100)}  # have no target
    result = invoke("--shape=nemotron-3-nano-4b", "--json")
    assert result.exit_code == len(missed)
    assert list(not_ok(json.loads(result.stdout))) == missed


@pytest.mark.parametrize(("shape", "tuned"), [("nemotron-3-nano-4b", 2), ("qwen3.5-9b", 0)])
def test_stock_mamba_is_tuned_for_each_scenario(shape, tuned, engines):
    invoke("--shape", shape)
    folders = {job.tuned_settings: job.contender for job in engines["jobs"] if job.tuned_settings}
    assert list(folders.values()) == ["vLLM"] * tuned


@pytest.mark.slow
def test_vllm_reads_the_tuned_settings(monkeypatch, tmp_path):
    mamba_ssm = pytest.importorskip("vllm.model_executor.layers.mamba.ops.mamba_ssm")
    drawn, folder = [], str(tmp_path / "tuned")
    monkeypatch.setattr(Shape, "draw", lambda shape, *_: drawn.append(shape) or {"state": None})
    monkeypatch.setattr(tuning.mamba, "is_tuned", lambda state: False)
    launches = iter([(4, 8), (16, 2)])
    monkeypatch.setattr(tuning.mamba, "fastest_launch", lambda step: next(launches))
    monkeypatch.setattr(mamba_ssm, "get_ssm_device_name", lambda: "a_gpu")
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", folder)
    model = str(model_shapes.write_config("nemotron-3-nano-4b", tmp_path))
    tuning.write_settings(
        Job(model, None, Workload(), 1, [], Scenario.MTP, Contender.VLLM, folder), print
    )
    assert drawn == [Shape(4, batch, "float32", 96, 80, 128) for batch in (1, 128)]
    monkeypatch.setattr(mamba_ssm, "get_ssm_configs", mamba_ssm.get_ssm_configs.__wrapped__)
    choose = mamba_ssm._try_get_optimal_ssm_config_cached.__wrapped__
    assert [choose(80, 128, batch, 96, "float32", False) for batch in (2, 100)] == [(4, 8), (16, 2)]


@pytest.mark.parametrize(
    ("version", "shape", "has_peer"),
    [
        ("0.35.0", "nemotron-3-nano-4b", True),
        ("0.35.0", "qwen3.5-9b", False),
        ("0.36.0", "qwen3.5-9b", True),
    ],
)
def test_mtp_meets_replayssm_where_that_verifies(
    version, shape, has_peer, engines, monkeypatch, tmp_path
):
    monkeypatch.setattr(comparison, "_text", lambda model, workload: [0])
    monkeypatch.setattr("vllm.__version__", version)
    invoke("--model", str(model_shapes.write_config(shape, tmp_path)), "--scenario=mtp")
    assert ("ReplaySSM" in [job.contender for job in engines["jobs"]]) == has_peer


@pytest.mark.parametrize(
    ("gpu", "options"),
    [
        ("A100", []),
        ("B200", []),
        ("H100", ["--shape=Qwen3.5-27B"]),
        ("H100", ["--model", QWEN]),
        ("H100", ["--requests=64"]),
        ("H100", ["--enforce-eager"]),
    ],
)
def test_targets_apply_only_for_the_standard_run(gpu, options, engines):
    engines |= {"gpu": gpu, "mtp ebbtide": ours(seconds=2)}
    result = invoke(*options)
    assert result.exit_code == 0
    assert "Targets apply only" in result.stdout
    assert "ok" not in result.stdout.split()


def test_options_reach_every_run(engines):
    workload = ["--requests=4", "--input-tokens=5", "--output-tokens=6"]
    invoke("--scenario=mtp", "-tp", "2", *workload, "--kv-cache-dtype=fp8")
    assert [job.contender for job in engines["jobs"]] == ["ebbtide", "vLLM", "ReplaySSM"]
    for job in engines["jobs"]:
        assert (job.scenario, job.workload) == ("mtp", Workload(4, 5, 6))
        assert job.engine_options == ["-tp", "2", "--kv-cache-dtype=fp8"]


@pytest.mark.parametrize(("gpu", "exit_code"), [("H100", 1), ("H20", 1), ("A100", 0)])
def test_a_peer_that_fails_leaves_its_ratios_unmeasured(gpu, exit_code, engines):
    engines |= {"gpu": gpu, "plain ReplaySSM": child.Failure("ValueError: [/no] room", "log\n")}
    result = invoke("--json")
    assert result.exit_code == exit_code
    figures = Figure.SPEED, Figure.ONE_REQUEST, Figure.PROMPTS, Figure.HOST, Figure.CAPACITY
    assert not_ok(json.loads(result.stdout)) == {
        f"plain {x} ReplaySSM": "unmeasured" for x in figures
    }
    table = invoke().stdout
    assert "ReplaySSM left out of plain: ValueError: [/no] room" in table
    assert table.count("unmeasured") == len(figures)


@pytest.mark.parametrize("outcome", [a_run(0.1), child.Failure("no room")])
def test_ebbtide_has_to_serve(outcome, engines):
    engines |= {"gpu": "A100", "mtp ebbtide": outcome}
    result = invoke("--scenario=mtp", "--json")
    assert result.exit_code == 1
    assert set(not_ok(json.loads(result.stdout)).values()) == {"unmeasured"}


def test_ebbtide_is_not_compared_with_itself(engines):
    engines["mtp vLLM"] = ours(seconds=1, fit=100)
    assert "though it wasn't selected" in invoke().stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Qwen/Qwen3.5-9B"], "write --model Qwen/Qwen3.5-9B"),
        (["qwen3.5-27b"], "write --shape qwen3.5-27b"),
        (["--shape=qwen9"], "choose from qwen3.5-0.8b, qwen3.5-9b, qwen3.5-27b"),
        (["--shape=qwen3.5-9b", "--model", QWEN], "not both"),
        (["--model=./no/such/model"], "there is no folder ./no/such/model"),
        (["--attention-backend", "ebbtide"], "selects ebbtide itself"),
        (["--worker-extension-cls=a.B"], "sets --worker-extension-cls itself"),
    ],
)
def test_errors_name_their_cause(arguments, message, engines):
    result = invoke(*arguments, "--json")
    assert (result.exit_code, engines["jobs"]) == (2, [])
    assert message in json.loads(result.stdout)["error"]


def test_without_a_gpu_or_vllm(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs an NVIDIA GPU" in invoke().stderr
    monkeypatch.setattr(gpus, "installed_version", lambda package: None)
    assert "vLLM isn't installed" in invoke().stderr


@pytest.mark.slow
def test_the_first_child_stops_the_command_on_an_unknown_option(monkeypatch):
    monkeypatch.setattr(gpus, "find_gpu", lambda: gpus.Gpu("H100", (9, 0)))
    result = invoke("--no-such-option")
    assert result.exit_code == 2
    assert result.stderr.count("unrecognized arguments: --no-such-option") == 1


def test_the_kernels_options_are_not_silently_dropped(engines):
    result = CliRunner().invoke(app, ["bench", "--json", "engine"])
    assert (result.exit_code, engines["jobs"]) == (2, [])


@pytest.mark.parametrize(("seconds", "code"), [(1.0, 0), (1.02, 1)])
def test_the_prompt_scenario_counts_input_tokens(seconds, code, engines):
    engines["prompt ebbtide"] = ours(seconds)
    result = invoke("--scenario=prompt", "--json")
    runs = json.loads(result.stdout)["runs"]["prompt"]
    assert (result.exit_code, list(runs)) == (code, ["ebbtide", "vLLM"])
    assert runs["vLLM"]["tokens_per_second"] == 32_000
    assert {job.workload for job in engines["jobs"]} == {Workload(1, 32_000, 1)}


@pytest.mark.parametrize(
    ("seconds", "fit", "stock_seconds", "code"),
    [(0.51, 300, 1, 0), (0.53, 300, 1, 1), (0.53, 300, 1.1, 0), (0.5, 290, 1, 1), (0.9, 300, 1, 1)],
)
def test_a_connector_may_cost_little_or_what_it_costs_stock(
    seconds, fit, stock_seconds, code, engines
):
    engines["offloading ebbtide"] = ours(seconds, fit)
    engines["offloading vLLM"] = a_run(stock_seconds)
    result = invoke("--scenario=offloading", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, list(report["runs"])) == (code, ["mtp", "offloading"])
    assert report["kept"][0]["ebbtide"] == round(0.5 / seconds, 3)
    assert "as a share of MTP's" in " ".join(invoke("--scenario=offloading").stdout.split())


def test_scenarios_run_once_each_and_share_their_baseline(engines):
    named = ["decode-server", "plain", "offloading", "plain"]
    report = json.loads(invoke(*(f"--scenario={name}" for name in named), "--json").stdout)
    assert list(report["runs"]) == ["plain", "mtp", "offloading", "decode-server"]
    assert len(engines["jobs"]) == len({(x.scenario, x.contender) for x in engines["jobs"]})


def test_a_run_that_the_cpu_held_back_is_named(engines):
    for contender, busy in (("vLLM", 0.95), ("ReplaySSM", 0.6)):
        profile = Profile({"step": 1}, {"step": busy * 1e6})
        engines[f"mtp {contender}"] = replace(a_run(1), profile=profile)
    text = " ".join(invoke("--scenario=mtp").stdout.split())
    assert "the CPU held ReplaySSM back: its GPU was 60% busy" in text
    assert "held vLLM back" not in text


@pytest.fixture
def in_sglang(engines, monkeypatch):
    monkeypatch.setattr(gpus, "installed_version", lambda package: "1.0")
    return lambda *arguments: invoke("--engine=SGLang", *arguments)


def test_sides_take_turns_and_pool_their_repeats(engines, in_sglang):
    report = json.loads(in_sglang("--scenario=mtp", "--json").stdout)
    sides = ["ebbtide", "SGLang", "ReplaySSM"]
    assert [job.contender for job in engines["jobs"]] == [*sides, *reversed(sides)]
    assert list(report["runs"]["mtp"]) == sides
    assert len(report["runs"]["mtp"]["SGLang"]["seconds"]) == 2 * 3
    assert (report["passed"], report["synthetic_acceptance"]) == (True, 3)
    assert "sglang" in report["versions"]


def test_a_side_that_failed_gets_no_further_turn(engines):
    engines["mtp vLLM"] = child.Failure("no room")
    assert invoke("--scenario=mtp", "--turns=3").exit_code == 1
    assert [job.contender for job in engines["jobs"]].count("vLLM") == 1
    assert len(engines["jobs"]) == 7


@pytest.mark.parametrize(
    ("shape", "name", "missing", "meeting"),
    [
        ("qwen3.5-9b", "plain SGLang", a_run(0.549), a_run(0.551)),
        ("qwen3.5-9b", "plain ReplaySSM", a_run(0.499), a_run(0.501)),
        ("qwen3.5-9b", "mtp SGLang", a_run(0.534), a_run(0.536)),
        ("qwen3.5-9b", "mtp ReplaySSM", a_run(0.514), a_run(0.516)),
        ("qwen3.5-9b", "mtp ebbtide", ours(alone=0.405), ours(alone=0.404)),
        ("nemotron-3-nano-4b", "plain SGLang", a_run(0.574), a_run(0.576)),
        ("nemotron-3-nano-4b", "mtp SGLang", a_run(0.799), a_run(0.801)),
        ("nemotron-3-nano-4b", "mtp ReplaySSM", a_run(0.549), a_run(0.551)),
        ("nemotron-3-nano-4b", "mtp ebbtide", ours(fit=149), ours(fit=150)),
    ],
)
def test_each_must_in_sglang(shape, name, missing, meeting, engines, in_sglang):
    for outcome, code in ((meeting, 0), (missing, 1)):
        engines[name] = outcome
        assert in_sglang("--shape", shape).exit_code == code


@pytest.mark.parametrize(("side", "code"), [("ReplaySSM", 0), ("SGLang", 1)])
def test_only_replayssm_may_fail_to_start_in_sglang(side, code, engines, in_sglang):
    engines[f"mtp {side}"] = child.Failure("its kernel doesn't compile")
    result = in_sglang("--shape=nemotron-3-nano-4b")
    assert result.exit_code == code
    assert f"{side} left out of mtp: its kernel doesn't compile" in " ".join(result.stdout.split())


def test_replayssm_has_to_start_in_vllm(engines):
    engines["mtp ReplaySSM"] = child.Failure("no room")
    assert invoke("--shape=nemotron-3-nano-4b").exit_code == 1


def test_each_timed_figure_shows_its_widest_spread(engines):
    seconds = {Figure.ONE_REQUEST: [0.4, 0.5], Figure.PROMPTS: [0.3, 0.33]}
    engines["mtp vLLM"] = replace(a_run(), seconds=a_run().seconds | seconds)
    report = json.loads(invoke("--scenario=mtp", "--json").stdout)
    spreads = [line.cells[-1] for line in tables.figures(report).lines]
    assert spreads == ["3, within 3500%", "1, within 25%", "1, within 10%", "", ""]


def test_less_time_for_a_step_is_a_gain(engines, in_sglang):
    for name, time in (("ebbtide", 100.0), ("SGLang", 250.0)):
        run = ours() if name == "ebbtide" else a_run()
        engines[f"mtp {name}"] = replace(run, step_microseconds={Figure.ONE_REQUEST_GPU: time})
    report = json.loads(in_sglang("--scenario=mtp", "--json").stdout)
    ratios = {(row["figure"], row["peer"]): row["ratio"] for row in report["ratios"]}
    assert ratios[Figure.ONE_REQUEST_GPU, "SGLang"] == 2.5


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--scenario=offloading", "for vLLM alone"),
        ("--attention-backend=ebbtide", "selects ebbtide"),
    ],
)
def test_what_sglang_cannot_time(option, message, engines, in_sglang):
    result = in_sglang(option, "--json")
    assert (result.exit_code, engines["jobs"]) == (2, [])
    assert message in json.loads(result.stdout)["error"]
