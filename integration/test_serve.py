"""`vllm serve`, whose engine and worker are spawned processes."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
import torch

from checkpoints import NEMOTRON, QWEN
from ebbtide.cli.parity import models
from ebbtide.cli.parity.records import Sample

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def free_port():
    """Below those that Linux hands out, which another engine could take before ours binds."""
    while True:
        address = "127.0.0.1", random.SystemRandom().randrange(20_000, 32_768)
        with contextlib.suppress(OSError), socket.create_server(address):
            return address[1]


@contextlib.contextmanager
def serving(model, log, *options):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *options]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=1024", "--max-num-seqs=8"]
    command += ["--kv-cache-memory-bytes=1G", "--gpu-memory-utilization=0.05"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        return opener.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers))

    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        while True:
            assert server.poll() is None, log.read_text()[-5000:]
            with contextlib.suppress(urllib.error.URLError):
                call("/health")
                break
            time.sleep(0.5)
        yield call
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


ROUNDING = ["--enable-mamba-cache-stochastic-rounding", "--mamba-ssm-cache-dtype=float16"]
# The model, its options, its recurrent layers, what the table says of their steps, and the kernel.
SERVERS = {
    "qwen3_5": (QWEN, [], 3, "GDN decode and verify +3 +ebbtide", "delta::deferred_kernel"),
    "nemotron_h-rounding": (
        NEMOTRON,
        ROUNDING,
        4,
        "Mamba-2 decode and verify +4 +ebbtide +stochastic rounding",
        "mamba::deferred_kernel",
    ),
}


@pytest.mark.parametrize("server", SERVERS)
def test_the_flag_reaches_spawned_workers(server, tmp_path):
    model, options, layers, served, kernel = SERVERS[server]
    log, traces = tmp_path / "log", tmp_path / "traces"
    profiler = {"profiler": "torch", "torch_profiler_dir": str(traces)}
    profiler |= {"torch_profiler_use_gzip": False, "torch_profiler_with_stack": False}
    options = [*options, "--attention-backend=ebbtide", "--distributed-executor-backend=mp"]
    prompt = models.tokenise(str(model), "The return statement")
    request = {"prompt": prompt, "max_tokens": 64, "ignore_eos": True, "seed": 0}
    request |= {"logprobs": 0, "return_token_ids": True}

    with serving(model, log, *options, f"--profiler-config={json.dumps(profiler)}") as call:
        call("/start_profile", {})
        answer = json.load(call("/v1/completions", request))["choices"][0]
        call("/stop_profile", {})

    assert re.search(served, log.read_text())
    assert re.search(f"deferred state writes +{layers} +ebbtide", log.read_text())
    assert any(f"ebbtide::{kernel}" in path.read_text() for path in traces.rglob("*.json"))
    exact = models.score(
        models.load(str(model), torch.float32), [Sample(prompt, answer["token_ids"], [])]
    )
    errors = (torch.tensor(answer["logprobs"]["token_logprobs"]) - exact).abs()
    assert errors.mean() < 0.03  # stock's is about 0.01, and a lost state gives about 1
