from dataclasses import dataclass

import pytest
import torch
from prefill_checks import Prefill

from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.ops.library import has_float8, has_tma

ON_GPU = [
    pytest.param(algorithm, marks=pytest.mark.gpu)
    for algorithm in ("simple", "vertical", "horizontal")
]


@dataclass(frozen=True)
class Ssu:
    """Draws arguments of selective_state_update from the fields of a MambaCase."""

    device: str
    algorithm: str

    def __call__(self, **fields):
        return MambaCase(**fields).update(self.device) | {"algorithm": self.algorithm}


def on_gpu(algorithm):
    if algorithm != "simple" and not has_tma(torch.cuda.current_device()):
        pytest.skip("needs TMA")
    return Ssu("cuda", algorithm)


@pytest.fixture(scope="session", params=["cpu", *ON_GPU])
def ssu(request):
    return Ssu("cpu", "auto") if request.param == "cpu" else on_gpu(request.param)


@pytest.fixture(scope="session", params=ON_GPU)
def gpu_ssu(request):
    return on_gpu(request.param)


CHUNKED = [pytest.param(name, marks=pytest.mark.gpu) for name in ("chunked", "chunked-whole-heads")]


@pytest.fixture(params=["cpu", pytest.param("recurrent", marks=pytest.mark.gpu), *CHUNKED])
def prefill(request):
    return Prefill(request.param)


@pytest.fixture(params=CHUNKED)
def chunked(request):
    return Prefill(request.param)


@pytest.fixture
def needs_float8(request):
    if request.node.get_closest_marker("gpu") and not has_float8(torch.cuda.current_device()):
        pytest.skip("needs compute capability 8.9")
