"""Serving as an operator measures it. The reports hold the speeds, and no test asserts one."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

import throughput
from ebbtide.bench import gpu
from ebbtide.bench.engine.model_shapes import SHAPES
from ebbtide.bench.engine.records import Contender, Scenario, contenders
from ebbtide.engines.common.table import STATES_SPLIT
from test_parity import on_hopper

pytestmark = pytest.mark.slow


def work_of(run):
    points = [point for load in run["loads"].values() for point in load]
    return [(point["total_input_tokens"], point["total_output_tokens"]) for point in points]


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", [Scenario.PLAIN, Scenario.MTP])
@pytest.mark.parametrize("shape", ["qwen3.5-9b", "nemotron-3-nano-4b"])
def test_serving(shape, scenario, tmp_path):
    model, runs = throughput.write_model(shape, tmp_path / shape), {}
    for contender in contenders(scenario, SHAPES[shape]["model_type"]):
        log = tmp_path / f"{contender}.log"
        runs[contender] = throughput.measure(model, scenario, contender, log)
        is_deferred = re.search(r"deferred state writes +\d+ +ebbtide", log.read_text())
        assert bool(is_deferred) == (contender is Contender.EBBTIDE)
        assert (STATES_SPLIT in log.read_text()) == (bool(is_deferred) and on_hopper())
    report = {
        "shape": shape,
        "scenario": scenario,
        "gpu": torch.cuda.get_device_name(),
        "versions": gpu.versions(),
        "loads": {name: load._asdict() for name, load in throughput.LOADS.items()},
        "runs": runs,
    }
    if folder := os.environ.get("EBBTIDE_REPORTS"):
        Path(folder, f"serving-{shape}-{scenario}.json").write_text(json.dumps(report, indent=1))
    assert all(work_of(run) == work_of(runs[Contender.VLLM]) for run in runs.values())


class Echo(BaseHTTPRequestHandler):
    """Streams a word for each token that a completion asks for."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/completions":
            return self.send_error(404)
        self.server.prompts.append(request["prompt"].split())
        tokens = request["max_tokens"]
        events = [{"choices": [{"text": " w1"}]}] * tokens
        events.append({"usage": {"completion_tokens": tokens}})
        self.send_response(200)
        self.end_headers()
        for event in (*map(json.dumps, events), "[DONE]"):
            self.wfile.write(f"data: {event}\n\n".encode())


def test_the_client_sends_the_load_that_it_reports(tmp_path):
    model = throughput.write_model("nemotron-3-nano-4b", tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.prompts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        points = throughput.drive(server.server_port, model, throughput.Load(40, 8, (1, 3), 2), 0)
        server.shutdown()
    assert [(point["concurrency"], point["requests"]) for point in points] == [(1, 4), (3, 6)]
    assert sum(map(len, server.prompts)) == sum(point["total_input_tokens"] for point in points)
    assert all(20 <= len(prompt) <= 60 for prompt in server.prompts)
    assert len({prompt[0] for prompt in server.prompts}) == 10
    assert all(point[name] >= 0 for point in points for name in throughput.FIGURES)
