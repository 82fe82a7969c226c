import ctypes
import importlib.util
import os
import platform
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from ebbtide.parity.models import ACCELERATORS

HAS_GPU = torch.cuda.is_available()

# Tests are never timed, and a busy machine can make a first draw slow.
settings.register_profile("untimed", suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")

# Keeps transformers, the tests' reference for models, on plain PyTorch.
sys.modules.update(dict.fromkeys(ACCELERATORS))

# If a developer's shell selects ebbtide, the engines that should be stock would run it too.
for variable in ("EBBTIDE", "EBBTIDE_SETTINGS"):
    os.environ.pop(variable, None)

if not HAS_GPU:
    # Lets vLLM build configs, layers and metadata, and copy states. Its engine needs a GPU.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

if not HAS_GPU and platform.libc_ver()[0] == "glibc":
    # By default each large tensor gets fresh pages, and faulting them in doubles an oracle's time.
    M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
    for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(option, 1 << 30)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not item.get_closest_marker("gpu"):
            # The GPU tier leaves out the CPU cases of the tests that it has.
            item.own_markers = [mark for mark in item.own_markers if mark.name != "gpu_smoke"]
        elif not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
    yield  # pytest selects by marker, and groups the tests that share a fixture.
    if config.option.markexpr == "gpu_smoke":
        # A parity takes about as long as all the kernels' tests, so the parities start first.
        items.sort(key=lambda item: item.path.parent.name != "integration")


@pytest.fixture(scope="session", autouse=True)
def _own_compile_cache(tmp_path_factory):
    """torch.compile's shared cache can hold CPU code that is wrong on this processor."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def _leave_gpu_memory_to_other_processes():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


class KeepsItsArguments:
    """A kernel whose grid function writes to its arguments, as only the interpreter notices."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.kernel[lambda arguments: grid(dict(arguments))]


@pytest.fixture(scope="session")
def with_gpu_kernels():
    """Copies a module of vLLM's with its Triton kernels, in place of its C++ for the CPU."""
    vllm_platform = pytest.importorskip("vllm.platforms").current_platform

    def load(module):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vllm_platform, "is_cpu", lambda: False)
            copy = importlib.util.module_from_spec(module.__spec__)
            module.__spec__.loader.exec_module(copy)
        if hasattr(copy, "_causal_conv1d_fwd_kernel") and not torch.cuda.is_available():
            copy._causal_conv1d_fwd_kernel = KeepsItsArguments(copy._causal_conv1d_fwd_kernel)
        return copy

    return load
