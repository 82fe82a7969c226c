"""Checks that need a process of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SCRIPTS = [
    "launch_each_kernel.py",
    "launch_head_and_row_kernels.py",
    "launch_prefill.py",
    "launch_mamba_prefill.py",
    "launch_attention.py",
]
each_script = pytest.mark.parametrize("script", SCRIPTS)


@pytest.mark.parametrize(
    "name",
    ["geometry_test", "mamba_geometry_test", "attention_geometry_test", "chunk_geometry_test"],
)
def test_launch_plans(name, tmp_path):
    source, binary = HERE / f"{name}.cpp", tmp_path / name
    compile_line = ["c++", "-std=c++20", "-O1", f"-I{HERE.parents[1]}/csrc", source, "-o", binary]
    subprocess.run(compile_line, check=True)
    subprocess.run([binary], check=True)


@pytest.mark.slow
def test_importing_starts_neither_cuda_nor_an_engine():
    script = "import sys, torch, ebbtide.engines.vllm.patches, ebbtide.cli\n"
    script += "assert not torch.cuda.is_initialized() and 'vllm' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@each_script
def test_the_first_call_compiles_nothing(script, tmp_path):
    bare = {"PATH": "", "HOME": str(tmp_path), "CUDA_DISABLE_PTX_JIT": "1"}
    subprocess.run([sys.executable, HERE / script], env=os.environ | bare, check=True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.gpu
@pytest.mark.slow
@each_script
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_compute_sanitizer(script, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    command = ["timeout", "--signal=KILL", "900"]  # This also ends a hung kernel's process.
    command += ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    if tool != "initcheck":  # which has to see what torch's kernels write
        command += ["--kernel-name", "kns=ebbtide"]
    command += [sys.executable, HERE / script]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:4000] + done.stderr[-2000:]
    assert "SUMMARY: 0 " in done.stdout, done.stdout[:4000]
