"""What setup.py makes of TORCH_CUDA_ARCH_LIST and EBBTIDE_BUILD_CACHE."""

import os
import runpy
import shutil
from pathlib import Path

import pytest
import setuptools
from torch.utils import cpp_extension

ROOT = Path(__file__).parents[1]


def read_setup(root, monkeypatch, **variables):
    arguments = {}
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", "toolkit")
    monkeypatch.setattr(setuptools, "setup", arguments.update)
    runpy.run_path(root / "setup.py")
    return arguments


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
    built = read_setup(ROOT, monkeypatch, TORCH_CUDA_ARCH_LIST=requested)
    flags = built["ext_modules"][0].extra_compile_args["nvcc"]
    assert [flag.split("code=")[-1] for flag in flags if "gencode" in flag] == targets.split()


def test_only_the_same_sources_and_targets_share_a_library(tmp_path, monkeypatch):
    compiled = []

    def compile_library(command, extension):
        compiled.append(library := Path(command.get_ext_fullpath(extension.name)))
        library.parent.mkdir(parents=True)
        library.write_text(f"library {len(compiled)}")

    def build(header="one", name="kernel.h", targets="9.0a"):
        root = tmp_path / str(len(list(tmp_path.iterdir())))
        (root / "csrc").mkdir(parents=True)
        (root / "csrc" / name).write_text(header)
        shutil.copy(ROOT / "setup.py", root)
        variables = {
            "TORCH_CUDA_ARCH_LIST": targets,
            "EBBTIDE_BUILD_CACHE": str(tmp_path / "cache"),
        }
        arguments = read_setup(root, monkeypatch, **variables)
        command = object.__new__(arguments["cmdclass"]["build_ext"])
        command.get_ext_fullpath = lambda name: root / "lib" / f"{name}.so"
        command.build_extension(*arguments["ext_modules"])
        return (root / "lib/ebbtide._C.so").read_text()

    monkeypatch.setattr(cpp_extension.BuildExtension, "build_extension", compile_library)
    assert build() == build() == "library 1"
    changed = build(header="two"), build(name="other.h"), build(targets="8.0")
    assert changed == ("library 2", "library 3", "library 4")
    assert build() == "library 1"
