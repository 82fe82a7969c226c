from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

OPS = "vllm.model_executor.layers.mamba.ops"


@pytest.fixture
def interpreted_vllm(with_gpu_kernels, monkeypatch):
    """vLLM's Mamba-2 kernels in Triton's interpreter."""
    if torch.cuda.is_available():
        pytest.skip("Triton compiles where there is a GPU")
    monkeypatch.setattr(torch.accelerator, "device_index", lambda index: nullcontext())
    for name, function in [
        ("mamba_ssm", "selective_state_update"),
        ("causal_conv1d", "causal_conv1d_update"),
    ]:
        module = import_module(f"{OPS}.{name}")
        monkeypatch.setattr(module, function, getattr(with_gpu_kernels(module), function))
