import sys
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

from ebbtide.bench import layers, steps

OPS = "vllm.model_executor.layers.mamba.ops"
RECURRENCES = (
    "vllm.third_party.flash_linear_attention.ops",
    *(f"vllm.models.{model}.nvidia.ops.third_party.kda" for model in ("glm5next", "kimi_k3")),
)


@pytest.fixture
def two_layers(monkeypatch):
    """Tiny shapes would otherwise get many layers, to outgrow a GPU's L2 cache."""
    monkeypatch.setattr(layers, "BYTES_PER_GRAPH", 1)
    for name, value in {"BYTES_PER_STEP": 1, "GROUP_LAYERS": 2, "MODEL_LAYERS": 2}.items():
        monkeypatch.setattr(steps, name, value)


@pytest.fixture
def without_peers(monkeypatch):
    packages = ("vllm", "flashinfer")
    for name in {*packages, *(x for x in sys.modules if x.partition(".")[0] in packages)}:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def interpreted_vllm(with_gpu_kernels, monkeypatch):
    """vLLM's conv and Mamba-2 kernels in Triton's interpreter, in place of its C++ for the CPU."""
    if torch.cuda.is_available():
        pytest.skip("Triton compiles where there is a GPU")
    monkeypatch.setattr(torch.accelerator, "device_index", lambda index: nullcontext())
    for name, function in [
        ("mamba_ssm", "selective_state_update"),
        ("causal_conv1d", "causal_conv1d_update"),
        ("causal_conv1d", "causal_conv1d_fn"),
    ]:
        module = import_module(f"{OPS}.{name}")
        monkeypatch.setattr(module, function, getattr(with_gpu_kernels(module), function))
    # The interpreter patches Triton's functions by name, and misses vLLM's alias of this one.
    tl = import_module("triton.language")
    for package in RECURRENCES:
        monkeypatch.setattr(import_module(f"{package}.fused_recurrent"), "exp", lambda x: tl.exp(x))
