"""Makes SGLang take the stand-in GPU for a real one. This must precede its other imports."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock

import torch

from ebbtide.doctor.cards import Card
from ebbtide.doctor.stand_in_gpu import set_answers

COMPILED = ("sgl_kernel", "sgl_fa3", "deep_gemm", "deep_ep", "flash_mla", "torch_memory_saver")


class IdleKernels(MetaPathFinder, Loader):
    """Replaces SGLang's compiled packages, which may need the driver even to be imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_compiled = name.partition(".")[0] in COMPILED
        return ModuleSpec(name, self, is_package=True) if is_compiled else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = mock.MagicMock().__getattr__


def install(card: Card) -> None:
    sys.meta_path.insert(0, IdleKernels())
    os.environ.update(FLASHINFER_DISABLE_JIT="1", FLASHINFER_NO_DOWNLOAD="1")
    memory = int(card.gibibytes * 2**30)
    set_answers(
        torch.cuda, device_count=1, set_device=None, mem_get_info=(memory, memory), empty_cache=None
    )
    vars(torch.cuda)["device"] = nullcontext  # FlashInfer enters its workspace's device
    _answer_for_triton(card)
    _fetch_only_configs()

    from sglang.srt.utils import device

    set_answers(device, get_nvgpu_memory_capacity=memory >> 20)  # it would ask nvidia-smi


def _answer_for_triton(card: Card) -> None:
    """SGLang's layers ask Triton about the GPU as they are imported, and it asks the driver."""
    from triton.backends.compiler import GPUTarget  # type: ignore[import-untyped]
    from triton.runtime import driver  # type: ignore[import-untyped]

    major, minor = card.capability
    target = GPUTarget("cuda", 10 * major + minor, warp_size=32)
    driver.set_active(mock.MagicMock(get_current_target=lambda: target))


def _fetch_only_configs() -> None:
    """SGLang downloads a draft model's whole folder, if it is inside the model's repository."""
    import huggingface_hub

    fetch = huggingface_hub.snapshot_download
    vars(huggingface_hub)["snapshot_download"] = lambda *args, **options: fetch(
        *args, **options | {"allow_patterns": ["*config.json", "*.py"]}
    )
