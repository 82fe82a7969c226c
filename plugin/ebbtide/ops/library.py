"""Loads the compiled library and answers questions about it."""

from collections.abc import Callable

import torch

from ebbtide import _C

ARCHITECTURES = tuple(_C.ARCHITECTURES.split(","))


def register_reference(name: str, reference: Callable[..., None]) -> None:
    """Registers an op's CPU and fake implementations. The op only writes into its arguments.

    The CPU runs the extension's own argument checks first, so that both devices refuse alike.
    """
    check = getattr(torch.ops.ebbtide, f"_check_{name}").default

    def on_cpu(*args: object) -> None:
        check(*args)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            reference(*args)

    torch.library.impl(f"ebbtide::{name}", "cpu", on_cpu)
    torch.library.register_fake(f"ebbtide::{name}", lambda *args: None)


def has_tma(gpu: int) -> bool:
    """Whether the code that runs on this GPU can use TMA."""
    return bool(torch.ops.ebbtide._compiled_compute(gpu) >= 90)


def has_float8(gpu: int) -> bool:
    """Whether the code that runs on this GPU can convert e4m3, as attention does."""
    return bool(torch.ops.ebbtide._compiled_compute(gpu) >= 89)


def has_warpgroup_mma(gpu: int) -> bool:
    """Whether the code that runs on this GPU is sm_90a's, which has attention's prefill kernel."""
    return bool(torch.ops.ebbtide._has_warpgroup_mma(gpu))


def unsupported_device_reason(device: torch.device) -> str | None:
    """Why the ops can't run on `device`, or None if they can."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.cuda is None:
        return "the kernels need an NVIDIA GPU"
    index = torch.cuda.current_device() if device.index is None else device.index
    try:
        if torch.ops.ebbtide._compiled_compute(index):
            return None
    except RuntimeError as error:  # For example, the driver is older than CUDA 13.
        return str(error).removeprefix("ebbtide: ")
    capability = "{}.{}".format(*torch.cuda.get_device_capability(index))
    return (
        f"this build ({', '.join(ARCHITECTURES)}) has no code for compute capability "
        f"{capability}; reinstall with TORCH_CUDA_ARCH_LIST={capability}"
    )
