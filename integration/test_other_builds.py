"""Builds whose targets differ from the GPU that runs them."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
ROOT = Path(__file__).parents[1]


def build(architectures, folder):
    """Gives an environment in which Python imports that build."""
    for name in ("csrc", "plugin"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    script = "from setuptools import build_meta; build_meta.build_wheel('.')"
    environment = os.environ | {"TORCH_CUDA_ARCH_LIST": architectures}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return os.environ | {"PYTHONPATH": f"{folder}/site:{os.environ.get('PYTHONPATH', '')}"}


def doctor(environment):
    command = [sys.executable, "-m", "ebbtide", "doctor", "--json"]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    return done.returncode, {check["name"]: check for check in json.loads(done.stdout)["checks"]}


def test_compute_80_ptx_runs_on_a_newer_gpu(tmp_path):
    environment = build("8.0+PTX", tmp_path)
    code, checks = doctor(environment)
    assert checks["ebbtide"]["detail"].endswith("sm_80, compute_80")
    assert code == 0, checks
    command = [sys.executable, "-m", "pytest", "-q", "-m=gpu", "-k=head_ratios or head_sizes"]
    subprocess.run([*command, ROOT / "tests/ops/test_delta.py"], env=environment, check=True)


def test_attention_runs_on_the_code_for_sm_89(tmp_path):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs compute capability 8.9")
    command = [sys.executable, "-m", "pytest", "-q", "-m=gpu", "-k=head_sizes or pages or options"]
    environment = build("8.9+PTX", tmp_path)
    subprocess.run([*command, ROOT / "tests/ops/test_attention.py"], env=environment, check=True)


def test_a_build_without_matching_code_says_so(tmp_path):
    major, minor = torch.cuda.get_device_capability()
    code, checks = doctor(build("9.0a" if major == 8 else "8.9", tmp_path))
    assert code == 1
    assert f"reinstall with TORCH_CUDA_ARCH_LIST={major}.{minor}" in checks["GPU 0"]["detail"]
