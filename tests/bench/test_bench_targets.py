"""Each suite's shapes and targets, with the timings given."""

import json
import runpy
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from bench_fakes import AMPERE, TINY, Given, cpu, invoke_with_times

from ebbtide.bench import runner, suite
from ebbtide.bench.suites import attention, kda, kda_prefill, prefill, step
from ebbtide.bench.suites.attention import NEMOTRON_3, QWEN_27B

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
OURS = {"ebbtide": 100}


def row_of(module, shape, times, ceiling=3e12):
    given = replace(module.SUITE, trial=lambda shape, device: Given(times))
    return runner.measure(given, shape, cpu(times), ceiling)


def results_of(name):
    return BENCHMARKS / f"results/{'bench' if name == 'step' else name}.json"


@pytest.mark.parametrize("name", TINY)
def test_the_quick_shapes_are_among_the_distinct_shapes(name):
    loaded = suite.load(name)
    assert len(set(loaded.shapes)) == len(loaded.shapes)
    assert set(loaded.quick_shapes) < set(loaded.shapes)


@pytest.mark.parametrize("name", [name for name in TINY if results_of(name).exists()])
def test_the_shapes_and_keys_are_those_of_the_published_results(name):
    published, loaded = json.loads(results_of(name).read_text()), suite.load(name)
    report = json.loads(invoke_with_times(name, OURS, "--json").stdout)
    assert report.keys() == published.keys()
    for shape, new, old in zip(loaded.shapes, report["rows"], published["rows"], strict=True):
        assert asdict(shape).items() <= old.items()
        assert new["work"] == old["work"]
        assert new.keys() >= old.keys() - {"layer_microseconds"}  # That one needs a peer.


@pytest.mark.parametrize(
    ("name", "peers", "statuses"),
    [
        ("step", {"vLLM": 130}, "ok ok ok " * 2),
        ("step", {"vLLM": 129.9}, "failed ok ok " * 2),
        ("step", {"vLLM": 100}, "failed failed ok " * 2),
        ("step", {"vLLM": 99.9}, "failed " * 6),
        ("step", {}, "unmeasured " * 6),
        ("deferred", {"vLLM": 300, "ReplaySSM": 105}, "ok ok ok ok"),
        ("deferred", {"vLLM": 299.9, "ReplaySSM": 105}, "ok ok ok failed"),
        ("deferred", {"vLLM": 300, "ReplaySSM": 104.9}, "ok failed ok ok"),
        ("deferred", {"vLLM": 300}, "ok unmeasured ok ok"),
        ("deferred", {"vLLM": 120}, "ok failed ok failed"),
        ("deferred", {"vLLM": 119.9}, "failed " * 4),
        ("mamba", {"vLLM": 110.1, "FlashInfer": 120}, "ok " * 10),
        ("mamba", {"vLLM": 120, "FlashInfer": 109.9}, "ok ok failed ok ok " * 2),
        ("mamba", {"vLLM": 100}, "ok ok failed ok ok " * 2),
        ("mamba", {"vLLM": 99.9, "FlashInfer": 200}, "failed " * 10),
        ("mamba", {"FlashInfer": 111}, "ok " * 10),
        ("mamba", {}, "unmeasured " * 10),
        ("mamba_deferred", {"vLLM": 300, "ReplaySSM": 180}, "ok ok " * 2),
        ("mamba_deferred", {"vLLM": 299.9, "ReplaySSM": 180}, "ok failed " * 2),
        ("mamba_deferred", {"vLLM": 300, "ReplaySSM": 179.9}, "ok failed " * 2),
        ("mamba_deferred", {"vLLM": 170, "ReplaySSM": 100}, "ok failed " * 2),
        ("mamba_deferred", {"vLLM": 169.9, "ReplaySSM": 100}, "failed " * 4),
        ("mamba_deferred", {"vLLM": 170, "ReplaySSM": 99.9}, "failed " * 4),
        ("mamba_deferred", {"vLLM": 300}, "unmeasured " * 4),
        ("olmo", {"vLLM": 140}, "ok ok"),
        ("olmo", {"vLLM": 139.9}, "ok failed"),
        ("olmo", {"vLLM": 99.9}, "failed failed"),
        ("kda", {"GLM, Triton": 140, "GLM, specialised": 100}, "ok " * 15),
        ("kda", {"GLM, specialised": 99.9}, "unmeasured " * 12 + "ok " * 3),
        ("kda", {"GLM, Triton": 134.9}, ("ok failed " * 3) * 2 + "ok " * 3),
        ("prefill", {}, "unmeasured " * 16),
        ("kda_prefill", {}, "unmeasured " * 6),
        ("attention", {}, "unmeasured " * 22),
    ],
)
def test_each_must(name, peers, statuses):
    result = invoke_with_times(name, OURS | peers, "--quick", "--json")
    rows, expected = json.loads(result.stdout)["rows"], statuses.split()
    assert [(x["status"], x["passed"]) for x in rows] == [(x, x != "failed") for x in expected]
    assert result.exit_code == ("failed" in expected)
    shown = invoke_with_times(name, OURS | peers, "--quick").stdout.lower().split()
    assert {"ok", "failed", "unmeasured"} & set(shown) == set(expected)


@pytest.mark.parametrize(
    ("shape", "fastest", "target"),
    [
        ((1, 1, 8), "Kimi-K3, Triton", ("Kimi-K3", 1.0, 1.3)),
        ((1, 128, 12), "Kimi-K3, fused", ("Kimi-K3", 1.35, 1.7)),
        ((1, 128, 64), "GLM, Triton", ("GLM", 1.35, 1.7)),
        ((4, 1, 12), "GLM, Triton", ("GLM", 1.0, 1.4)),
        ((8, 128, 8), "RecoverSSM", ("RecoverSSM", 1.4, 2.2)),
    ],
)
def test_kda_is_judged_against_its_fastest_peer(shape, fastest, target):
    shape = kda.Shape(*shape)
    times = {x.label: 300 for x in kda.contenders(shape)} | OURS | {fastest: 99}
    [judged] = row_of(kda, shape, times)["targets"]
    assert tuple(judged.values()) == (*target, "failed")


@pytest.mark.parametrize(("glm", "status"), [(100, "ok"), (99.9, "failed")])
@pytest.mark.parametrize("heads", [8, 12, 64])
def test_a_prompts_kda_layer_has_to_be_level_with_vllms(heads, glm, status):
    times = OURS | {"FlashKDA, as in GLM": glm, "FlashKDA, as in Kimi-K3": 120}
    row = row_of(kda_prefill, prefill.Shape(prefill.KDA_LAYER, 1, 8192, heads, heads), times)
    assert (row["status"], row["problems"]) == (status, {})


@pytest.mark.parametrize(
    ("name", "peer", "line"),
    [
        ("kda", "GLM, specialised", "| 8, projecting g | 4 | 1 |"),
        ("olmo", "vLLM", "| 30 | 1 | 1 |"),
    ],
)
def test_a_models_table_comes_with_its_report(name, peer, line):
    script = runpy.run_path(str(BENCHMARKS / "write_docs.py"))
    reports = {key: x for key, x in script["load"]().items() if key != name}
    assert line not in script["page"](reports)
    reports[name] = json.loads(invoke_with_times(name, OURS | {peer: 150}, "--json").stdout)
    assert f"{line} 100.0 | 150.0 (**1.50x**) |" in script["page"](reports)


@pytest.mark.parametrize(("ours", "exit_code"), [(OURS, 0), ({}, 1)])
def test_other_gpus_fail_only_if_our_op_does(ours, exit_code):
    result = invoke_with_times("deferred", ours | {"vLLM": 50}, "--quick", capability=AMPERE)
    assert result.exit_code == exit_code


@pytest.mark.parametrize(
    ("name", "failures"), [("mamba", 10), ("mamba_deferred", 4), ("deferred", 26)]
)
def test_how_many_shapes_have_a_target_against_vllm(name, failures):
    rows = json.loads(invoke_with_times(name, OURS | {"vLLM": 99}, "--json").stdout)["rows"]
    assert [row["passed"] for row in rows].count(False) == failures


@pytest.mark.parametrize(("theirs", "status"), [(99.1, "ok"), (98.9, "failed")])
def test_the_recurrence_has_to_match_flashinfer_within_the_noise(theirs, status):
    row = row_of(step, step.Shape("recurrence", 32, "float32", 1, 1), OURS | {"FlashInfer": theirs})
    assert row["target"] == {"peer": "FlashInfer", "must": 1, "goal": None}
    assert row["status"] == status


@pytest.mark.parametrize(
    ("shape", "floor", "expected"),
    [
        ((64, 1, 8192, *QWEN_27B), 76, [("XQA", 0.98, 1.25)]),
        ((64, 8, 8192, *NEMOTRON_3), 95, [("XQA", 0.98, 1.0)]),
        ((1, 1, 32_768, *QWEN_27B), 50, [("XQA", 1.0, 1.25)]),
        ((128, 1, 256, *QWEN_27B), 50, [("XQA", 1.0, 1.15)]),
        ((1, 512, 512, *QWEN_27B), 1, [("FA4", 1.0, 1.2)]),
        ((1, 8192, 8192, *QWEN_27B), 1, [("FA4", 1.3, 1.6)]),
        ((1, 2048, 32_768, *NEMOTRON_3), 1, [("FA4", 1.05, 1.3)]),
        ((2, 4, 128, 4, 2, 64), 1, []),
    ],
)
def test_attentions_targets(shape, floor, expected):
    shape = attention.Shape(*shape)
    times = OURS | {"FA3": 200, "XQA": 100, "FA4": 150}
    row = row_of(attention, shape, times, shape.traffic / floor * 1e6)
    assert [(x["peer"], x["must"], x["goal"]) for x in row["targets"]] == expected
    assert row["speed_up"]["FA4"] == 1.5


def test_the_terminal_shows_targets_and_the_page_does_not():
    times = OURS | {"ebbtide vertical": 123.4, "vLLM": 105}
    shown = invoke_with_times("mamba", times, "--quick").stdout
    for text in ("96x80x128, fp32", "105.0 (1.05x)", "1.1 / 1.4, missed", "vertical", "123.4"):
        assert text in shown

    script = runpy.run_path(str(BENCHMARKS / "write_docs.py"))
    reports = {name: x for name, x in script["load"]().items() if "mamba" not in name}
    assert "96x80x128, fp32" not in script["page"](reports)
    reports["mamba"] = json.loads(invoke_with_times("mamba", times, "--json", "--quick").stdout)
    page = script["page"](reports)
    assert "| 96x80x128, fp32 state | 4 | 1 | 100.0 | 105.0 (**1.05x**) | 7% |\n" in page
    assert "| 96x80x128, fp32 state | 4 | 1 | 100.0 |  | 123.4 |  |\n" in page
    assert "Must" not in page
    assert "<!-- if" not in page
