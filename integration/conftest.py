import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def _children_can_import_these_modules(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def _no_triton_autotuning(request, monkeypatch):
    """Tuning vLLM's Mamba-2 and KDA prefill takes minutes, and matters only where it is timed."""
    if request.path.name != "test_throughput.py":
        monkeypatch.setenv("VLLM_TRITON_FORCE_FIRST_CONFIG", "1")


@pytest.fixture
def fast_bf16(monkeypatch):
    """Runs the CPU's bf16 convs and linear layers in fp32, and rounds their results to bf16.

    Their own kernels also sum in fp32, but are far slower on a processor without bf16 instructions.
    """

    def is_cpu_bf16(value):
        return torch.is_tensor(value) and value.is_cpu and value.dtype == torch.bfloat16

    def in_fp32(function, *args, **kwargs):
        if not is_cpu_bf16(args[0]):
            return function(*args, **kwargs)
        args = [x.float() if is_cpu_bf16(x) else x for x in args]
        kwargs = {name: x.float() if is_cpu_bf16(x) else x for name, x in kwargs.items()}
        return function(*args, **kwargs).bfloat16()

    for name in ("conv1d", "linear"):
        function = getattr(torch.nn.functional, name)
        monkeypatch.setattr(torch.nn.functional, name, functools.partial(in_fp32, function))


@pytest.fixture
def parity(request):
    """Runs `ebbtide parity --json`. With EBBTIDE_REPORTS set, keeps each report in that folder."""

    def run(model, *options):
        command = [sys.executable, "-m", "ebbtide", "parity", "--json", "--model", model, *options]
        done = subprocess.run(command, capture_output=True)
        assert done.returncode in (0, 1), done.stderr.decode()
        assert done.stdout, done.stderr.decode()
        report = json.loads(done.stdout)
        assert report["passed"] == (done.returncode == 0)
        if folder := os.environ.get("EBBTIDE_REPORTS"):
            Path(folder, f"{request.node.name}.json").write_bytes(done.stdout)
        return report

    return run


@pytest.fixture
def sglang_with_a_fault(tmp_path_factory, monkeypatch):
    """Installs the fault as an SGLang plugin, so that each scheduler plants it."""
    plugin = tmp_path_factory.mktemp("site") / "fault-0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: fault\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[sglang.srt.plugins]\nfault = planted_sglang_fault:register\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(plugin.parent), prepend=os.pathsep)
