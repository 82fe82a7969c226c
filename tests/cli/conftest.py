from contextlib import nullcontext
from importlib import import_module
from importlib.util import module_from_spec

import pytest
import torch

OPS = "vllm.model_executor.layers.mamba.ops"


@pytest.fixture
def interpreted_vllm(monkeypatch):
    """vLLM's Mamba-2 kernels in Triton's interpreter, in place of its C++ for the CPU."""
    platform = pytest.importorskip("vllm.platforms").current_platform
    if torch.cuda.is_available():
        pytest.skip("Triton compiles where there is a GPU")
    monkeypatch.setattr(torch.accelerator, "device_index", lambda index: nullcontext())
    for name, function in [
        ("mamba_ssm", "selective_state_update"),
        ("causal_conv1d", "causal_conv1d_update"),
    ]:
        module = import_module(f"{OPS}.{name}")
        with monkeypatch.context() as patch:
            patch.setattr(platform, "is_cpu", lambda: False)
            copy = module_from_spec(module.__spec__)
            module.__spec__.loader.exec_module(copy)
        monkeypatch.setattr(module, function, getattr(copy, function))
