"""Runs an engine's server on loopback, and checks its answers."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import torch

from ebbtide.parity import models
from ebbtide.parity.records import Sample

FLAG = "--attention-backend=ebbtide"
SMALL = ["--max-model-len=1024", "--max-num-seqs=8"]  # for vLLM
SMALL += ["--kv-cache-memory-bytes=1G", "--gpu-memory-utilization=0.05"]


def free_port():
    """The port is below the ephemeral range, so no engine takes it before the server binds."""
    while True:
        address = "127.0.0.1", random.SystemRandom().randrange(20_000, 32_768)
        with contextlib.suppress(OSError), socket.create_server(address):
            return address[1]


class Server:
    """A server in a process group of its own. Calling it sends a request, and gives the reply."""

    def __init__(self, log, module, *options, variables=None):
        self.log, self.port = log, free_port()
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        command = [sys.executable, "-m", module, *options]
        command += ["--host=127.0.0.1", f"--port={self.port}"]
        environment = os.environ | (variables or {})
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, start_new_session=True
            )

    def __call__(self, path, body=None, timeout=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        return self.opener.open(request, timeout=timeout)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def wait_until_healthy(self):
        while True:
            assert self.process.poll() is None, self.log.read_text()[-5000:]
            with contextlib.suppress(urllib.error.URLError):
                self("/health")
                return
            time.sleep(0.5)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def serving(log, module, *options):
    with Server(log, module, *options) as server:
        server.wait_until_healthy()
        yield server


def complete(call, prompt):
    """The tokens that vLLM samples, and their log-probabilities."""
    request = {"prompt": prompt, "max_tokens": 64, "ignore_eos": True, "seed": 0}
    request |= {"logprobs": 0, "return_token_ids": True}
    answer = json.load(call("/v1/completions", request))["choices"][0]
    return answer["token_ids"], answer["logprobs"]["token_logprobs"]


def assert_likely(model, prompt, tokens, logprobs):
    exact = models.score(models.load(str(model), torch.float32), [Sample(prompt, tokens, [])])
    errors = (torch.tensor(logprobs) - exact).abs()
    assert errors.mean() < 0.03  # stock's is about 0.01, and a lost state gives about 1
