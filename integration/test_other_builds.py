"""Builds whose targets differ from the GPU that runs them."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from checkpoints import QWEN
from ebbtide.parity import models
from servers import FLAG, SMALL, assert_likely, complete, serving

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
ROOT = Path(__file__).parents[1]
ATTENTION_TESTS = (
    "head_sizes_and_queries",
    "pages",
    "options",
    "lengths_and_pages_out_of_range",
    "pages_further_apart_than_32_bits",
)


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


@pytest.mark.parametrize("minor", [0, 9], ids=["compute_80", "compute_89"])
def test_the_portable_kernels_run_from_ptx(minor, tmp_path):
    if torch.cuda.get_device_capability() < (8, minor):
        pytest.skip(f"needs compute capability 8.{minor}")
    environment = build(f"8.{minor}+PTX", tmp_path)
    code, checks = doctor(environment)
    assert checks["ebbtide"]["detail"].endswith(f"sm_8{minor}, compute_8{minor}")
    assert code == 0, checks
    tests = ["test_random_layouts.py", "test_conv_scratch.py", "test_mamba_prefill.py"]
    tests += [f"test_delta.py::test_{name}" for name in ("head_sizes", "head_ratios")]
    tests += [f"test_wide_heads.py::test_{name}" for name in ("wide_head_sizes", "olmos_layer")]
    if minor == 9:  # attention needs FP8
        tests += [f"test_attention.py::test_{name}" for name in ATTENTION_TESTS]
    command = [sys.executable, "-m", "pytest", "-q", "-m=gpu", *tests]
    subprocess.run(command, cwd=ROOT / "tests/ops", env=environment, check=True)

    log, prompt = tmp_path / "log", models.tokenise(str(QWEN), "The return statement")
    with (
        mock.patch.dict(os.environ, environment),
        serving(log, "vllm.entrypoints.cli.main", "serve", QWEN, FLAG, *SMALL) as call,
    ):
        assert_likely(QWEN, prompt, *complete(call, prompt))
    assert "its delta kernels passed their check" in log.read_text()
    assert re.search("GDN decode and verify +3 +ebbtide", log.read_text())


def test_a_build_without_matching_code_says_so(tmp_path):
    major, minor = torch.cuda.get_device_capability()
    code, checks = doctor(build("9.0a" if major == 8 else "8.9", tmp_path))
    assert code == 1
    assert f"reinstall with TORCH_CUDA_ARCH_LIST={major}.{minor}" in checks["GPU 0"]["detail"]
