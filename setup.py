"""Builds ebbtide._C ahead of time: abi3, the stable libtorch ABI, and no GPU needed."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
DEFAULT_ARCHITECTURES = "8.0+PTX 8.9 9.0a 10.0a 10.3a 12.0"
NVCC_WHEELS = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-crt", "cuda-cccl", "cuda-runtime", "nvvm")
]
NAMED_ARCHITECTURES = {
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


def find_toolkit() -> Path | None:
    """CUDA_HOME, else the first CUDA 13 toolkit on PATH, in /usr/local or among the wheels."""
    if home := os.environ.get("CUDA_HOME"):
        if not Path(home, "bin/nvcc").exists():
            sys.exit(f"ebbtide: CUDA_HOME={home} has no bin/nvcc; correct it or unset it")
        return Path(home)
    on_path = shutil.which("nvcc")
    homes = [Path(on_path).resolve().parents[1]] if on_path else []
    homes += [Path("/usr/local/cuda"), *(Path(entry, "nvidia/cu13") for entry in sys.path)]
    for candidate in homes:
        nvcc = candidate / "bin/nvcc"
        complete = nvcc.exists() and (candidate / "include/cuda_runtime.h").exists()
        if complete and "release 13." in subprocess.check_output([nvcc, "--version"], text=True):
            return candidate
    return None


def cuda_targets() -> list[str]:
    """TORCH_CUDA_ARCH_LIST as nvcc's names, such as sm_90a and compute_80."""
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or DEFAULT_ARCHITECTURES
    for name, versions in NAMED_ARCHITECTURES.items():
        requested = requested.replace(name, versions)
    targets = []
    for entry in requested.replace(";", " ").replace(",", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if not match:
            sys.exit(f"ebbtide: TORCH_CUDA_ARCH_LIST has {entry!r}; use forms like 9.0a or 8.0+PTX")
        if int(match[1]) >= 8:  # shared lists often name older GPUs too
            version = "".join(match.groups()[:3])
            code = "90a" if version == "90" else version  # prefill and attention need it
            targets += [f"sm_{code}", *([f"compute_{version}"] if match[4] else [])]
    if not targets:
        sys.exit("ebbtide: TORCH_CUDA_ARCH_LIST must name compute capability 8.0 or newer")
    return list(dict.fromkeys(targets))


def cached_library(toolkit: Path, targets: list[str]) -> Path | None:
    """Where EBBTIDE_BUILD_CACHE keeps the library for these sources, whichever folder they are in.

    The key leaves out torch and Python, since the library uses only their stable ABIs.
    """
    if not (folder := os.environ.get("EBBTIDE_BUILD_CACHE")):
        return None
    key = hashlib.sha256(subprocess.check_output([toolkit / "bin/nvcc", "--version"]))
    for file in sorted(filter(Path.is_file, [ROOT / "setup.py", *(ROOT / "csrc").rglob("*")])):
        key.update(bytes(file.relative_to(ROOT)) + hashlib.sha256(file.read_bytes()).digest())
    return Path(folder, "-".join(targets), f"{key.hexdigest()}.so")


def copy_atomically(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_suffix(f".{os.getpid()}.partial")
    os.replace(shutil.copy(source, partial), destination)


def build_with(toolkit: Path) -> None:
    os.environ["CUDA_HOME"] = str(toolkit)  # read when cpp_extension is imported
    from torch.utils.cpp_extension import BuildExtension, CUDAExtension

    targets = cuda_targets()

    class IncrementalBuild(BuildExtension):
        """Keeps objects between installs, apart for each set of targets."""

        def build_extensions(self) -> None:
            self.build_temp = str(ROOT / "build" / "-".join(targets))
            self.force = True  # ninja decides what is stale
            super().build_extensions()

        def build_extension(self, extension: Extension) -> None:
            built = Path(self.get_ext_fullpath(extension.name))
            cached = cached_library(toolkit, targets)
            if cached and cached.exists():
                copy_atomically(cached, built)
                return
            super().build_extension(extension)
            if cached and cached == cached_library(toolkit, targets):  # no source has changed since
                copy_atomically(built, cached)

    extension = CUDAExtension(
        "ebbtide._C",
        sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".cpp", ".cu")),
        include_dirs=[str(ROOT / "csrc")],
        py_limited_api=True,
        extra_compile_args={
            "cxx": [
                *("-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-DUSE_CUDA"),
                "-DTORCH_TARGET_VERSION=0x020a000000000000",
                f'-DEBBTIDE_ARCHITECTURES="{",".join(targets)}"',
            ],
            "nvcc": [
                *("-std=c++20", "-O3", "--threads=2", "--compress-mode=size"),
                "-Xcompiler=-fvisibility=hidden",
                *("-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"),
                *(f"-gencode=arch=compute_{name.split('_')[1]},code={name}" for name in targets),
            ],
        },
    )
    # A private CUDA runtime, so that the wheel doesn't depend on which one torch brings.
    extension.libraries = ["torch_cpu", "torch_cuda", "cudart_static", "dl", "rt", "pthread"]
    extension.extra_link_args = ["-s", "-Wl,--exclude-libs,ALL"]
    setup(
        ext_modules=[extension],
        cmdclass={"build_ext": IncrementalBuild},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )


if found := find_toolkit():
    build_with(found)
elif "egg_info" in sys.argv:
    # pip and uv are asking what else the build needs. They install it and run this file again.
    setup(setup_requires=NVCC_WHEELS)
else:
    sys.exit(f"ebbtide: no CUDA 13 nvcc found; set CUDA_HOME or install {' '.join(NVCC_WHEELS)}")
