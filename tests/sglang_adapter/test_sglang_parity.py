"""What parity expects of SGLang's schedulers, from their start-up tables."""

import gzip
import json
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import test_sglang_layers
from launches import MTP, NO_LOG
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.radix_attention import RadixAttention

from checkpoints import QWEN
from ebbtide.engines.common.table import part_of
from ebbtide.harness import sglang_probe
from ebbtide.parity import in_sglang
from ebbtide.parity.records import Job

build, build_on_a_b200 = test_sglang_layers.build, test_sglang_layers.build_on_a_b200


def is_due(runner, folder, running=32):
    def start(scheduler):
        test_sglang_layers.parts_of(runner)
        scheduler.max_running_requests = running

    (folder := folder / "tables").mkdir()
    sglang_probe._record_table(folder, start, SimpleNamespace())
    return {x.part: not x.unreached_reason for x in sglang_probe.read_tables(folder)[0]}


def test_without_drafts_the_decode_is_due(build, tmp_path):
    due = dict.fromkeys(("GDN decode", "deferred state writes", "GDN prefill"), True)
    assert is_due(build("qwen3_5"), tmp_path) == due


@pytest.mark.parametrize(("running", "due"), [(319, False), (320, True)])
def test_beside_flashinfer_only_a_large_decode_is_due(running, due, build_on_a_b200, tmp_path):
    """160 of this layer's states make 40 MiB."""
    parts = is_due(build_on_a_b200("qwen3_5"), tmp_path, running)
    assert parts["GDN decode"] == parts["deferred state writes"] == due


def test_with_drafts_the_verify_is_due(build, tmp_path):
    due = dict.fromkeys(("KDA verify", "deferred state writes", "KDA prefill"), True)
    assert is_due(build("kimi", *MTP), tmp_path) == due | {"KDA decode": False}


@pytest.mark.parametrize(
    ("options", "running", "state", "due"),
    [
        (NO_LOG, 32, "float", True),
        (NO_LOG, 8, "float", False),
        (NO_LOG, 32, "half", False),
        ([], 8, "", True),
        (MTP, 8, "", True),
    ],
)
def test_mamba_is_due_in_the_batches_that_it_serves(options, running, state, due, build, tmp_path):
    runner = build("mamba", *options)
    if state:
        temporal = getattr(runner.pool.mamba_cache.temporal, state)()
        runner.pool.mamba_cache = type(runner.pool.mamba_cache)(conv=[], temporal=temporal)
    assert is_due(runner, tmp_path, running)["Mamba-2 decode and verify"] == due


@pytest.mark.parametrize(
    ("options", "detail", "heads", "due"),
    [
        ([], "prefill needs larger pages", 32, True),
        (MTP, "prefill needs larger pages", 4, True),
        (MTP, "prefill needs larger pages", 32, False),
        (MTP, "", 32, True),
    ],
)
def test_attention_is_due_unless_a_verify_is_too_wide_for_small_pages(
    options, detail, heads, due, build
):
    runner = build("qwen3_5", *options).stand_in
    runner.model.append(RadixAttention(heads, 128, 1.0, num_kv_heads=1, layer_id=1))
    parts = [part_of("SGLang", "attention", "fp8_attention", None, detail)]
    assert (
        not sglang_probe._unreached_reasons(parts, runner, None, 32).get("fp8_attention")
    ) == due


def test_the_engines_schedulers_are_built_through_the_probe(monkeypatch, tmp_path):
    def launch(engine, server_args):
        (tmp_path / "target").write_bytes(pickle.dumps(engine.run_scheduler_process_func))
        raise InterruptedError

    monkeypatch.setattr(Engine, "__init__", launch)
    with pytest.raises(InterruptedError):
        in_sglang._run_here(Job(str(QWEN), [], 1, 100, ["--device=cuda"], True), print)
    script = f"""
import pickle, runpy
runpy.run_path({str(Path(__file__).with_name("conftest.py"))!r})
from sglang.srt.managers import scheduler
scheduler.run_scheduler_process = lambda *arguments: scheduler.Scheduler(*arguments)
target = pickle.load(open("target", "rb"))
from ebbtide.harness import sglang_probe
sglang_probe._record_table = lambda folder, build, own, *arguments: print(*arguments)
target("its", "arguments")
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.endswith("its arguments\n")


def test_every_stages_trace_is_read(tmp_path):
    folders = []

    def write_trace(stage):
        kernel = {"cat": "kernel", "name": f"void stage{stage}<1>(int)", "dur": 2.0}
        events = [kernel, {"name": "launch"}]
        trace = gzip.compress(json.dumps({"traceEvents": events}).encode())
        Path(folders[0], f"TP-0-PP-{stage}.trace.json.gz").write_bytes(trace)
        return []

    engine = SimpleNamespace(
        start_profile=lambda output_dir, **_: folders.append(output_dir),
        stop_profile=lambda: write_trace(0),
        generate=lambda **_: write_trace(1),
    )
    assert in_sglang._Server(engine, tmp_path).observe(list).launches == {"stage0": 1, "stage1": 1}
