"""What setup.py makes of TORCH_CUDA_ARCH_LIST."""

import os
import runpy
from pathlib import Path

import pytest
import setuptools
from torch.utils import cpp_extension


@pytest.mark.parametrize(
    ("requested", "targets"),
    [
        ("9.0", "sm_90a"),
        ("9.0a;9.0", "sm_90a"),
        ("7.5 8.0,9.0+PTX", "sm_80 sm_90a compute_90"),
        ("Hopper", "sm_90a compute_90"),
    ],
)
def test_hopper_always_gets_sm_90a(requested, targets, monkeypatch):
    built = {}
    monkeypatch.setattr(os, "environ", os.environ | {"TORCH_CUDA_ARCH_LIST": requested})
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", "toolkit")
    monkeypatch.setattr(setuptools, "setup", built.update)
    runpy.run_path(Path(__file__).parents[1] / "setup.py")
    flags = built["ext_modules"][0].extra_compile_args["nvcc"]
    assert [flag.split("code=")[-1] for flag in flags if "gencode" in flag] == targets.split()
