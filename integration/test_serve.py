"""`vllm serve`, whose engine and worker are spawned processes."""

import json
import re
import subprocess
import sys

import pytest

from checkpoints import NEMOTRON, QWEN
from ebbtide.parity import models
from servers import FLAG, SMALL, assert_likely, complete, free_port, serving
from workloads import UNKNOWN_CONNECTOR

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ROUNDING = ["--enable-mamba-cache-stochastic-rounding", "--mamba-ssm-cache-dtype=float16"]
REQUIRE = '{"require": ["deferred_state"]}'
# The model, its options, its recurrent layers, what the table says of their steps, and the kernel.
SERVERS = {
    "qwen3_5": (QWEN, [FLAG], 3, "GDN decode and verify +3 +ebbtide", "delta::deferred_kernel"),
    "nemotron_h-rounding": (
        NEMOTRON,
        [*ROUNDING, "--attention-backend=TRITON_ATTN"],  # with EBBTIDE=1
        4,
        "Mamba-2 decode and verify +4 +ebbtide +stochastic rounding",
        "mamba::deferred_kernel",
    ),
}


@pytest.mark.parametrize("server", SERVERS)
def test_the_selection_reaches_spawned_workers(server, tmp_path, monkeypatch):
    model, options, layers, served, kernel = SERVERS[server]
    monkeypatch.setenv("EBBTIDE", "" if FLAG in options else "1")
    monkeypatch.setenv("EBBTIDE_SETTINGS", REQUIRE)
    log, traces = tmp_path / "log", tmp_path / "traces"
    profiler = {"profiler": "torch", "torch_profiler_dir": str(traces)}
    profiler |= {"torch_profiler_use_gzip": False, "torch_profiler_with_stack": False}
    options = [*options, "--distributed-executor-backend=mp"]
    prompt = models.tokenise(str(model), "The return statement")

    options += [*SMALL, f"--profiler-config={json.dumps(profiler)}"]
    with serving(log, "vllm.entrypoints.cli.main", "serve", model, *options) as call:
        call("/start_profile", {})
        answer = complete(call, prompt)
        call("/stop_profile", {})
        metrics = call("/metrics").read().decode()

    assert re.search(served, log.read_text())
    assert re.search(f"deferred state writes +{layers} +ebbtide", log.read_text())
    deferral = f'^ebbtide:layers{{.*served_by="ebbtide",setting="deferred_state".*}} {layers}'
    assert re.search(deferral, metrics, re.MULTILINE)
    assert any(f"ebbtide::{kernel}" in path.read_text() for path in traces.rglob("*.json"))
    assert_likely(model, prompt, *answer)


def test_a_required_part_that_is_lost_stops_the_server(monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", REQUIRE)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", QWEN, FLAG, *SMALL]
    command += ["--host=127.0.0.1", f"--port={free_port()}", UNKNOWN_CONNECTOR]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
    )
    assert done.returncode
    assert re.search("WARNING.*deferred state writes are off", done.stdout)
    assert "deferred_state is required, but isn't ebbtide's: the KV connector" in done.stdout
