"""Gives vLLM its CUDA platform on the stand-in GPU. This must precede its other imports."""

import os
import sys
from functools import partial

import torch

GPUS = 1 << 16  # more than any options ask for
# These would give vLLM another platform, or make it connect to other ranks.
IGNORED_VARIABLES = ("VLLM_TARGET_DEVICE", "TRITON_INTERPRET", "VLLM_DISTRIBUTED_USE_SPLIT_GROUP")


def install() -> None:
    for variable in IGNORED_VARIABLES:
        os.environ.pop(variable, None)
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"  # vLLM would ask the network for its address
    sys.setdlopenflags(os.RTLD_LAZY)  # its extensions name functions of the hidden driver

    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class StandInPlatform(NonNvmlCudaPlatform):
        """Its base class learns of the GPU from torch alone."""

        @classmethod
        def device_count(cls) -> int:
            return GPUS

        @classmethod
        def is_confidential_compute(cls) -> bool:
            return False

        @classmethod
        def logical_device_id_to_visible_device_id(cls, device_id: int) -> int:
            return 0

    platforms._current_platform = StandInPlatform()
    vars(torch.ops._C)["get_cuda_view_from_cpu_tensor"] = partial(torch.empty_like, device="meta")

    from vllm.utils import flashinfer

    # vLLM would ask NVIDIA's server whether it can download kernels for Blackwell.
    flashinfer.has_nvidia_artifactory = lambda: True

    from vllm.model_executor.models import registry

    # vLLM inspects a model's class in a new process, which wouldn't have the stand-in.
    registry._run_in_subprocess = lambda function: function()
