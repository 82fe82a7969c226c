"""The checks of `ebbtide doctor`: the GPUs, the engines, and each kernel against float64."""

import os
from collections.abc import Iterator
from importlib import metadata
from typing import Literal, NamedTuple

import torch

from ebbtide import __version__
from ebbtide.checks import kernels
from ebbtide.engines.common.engine import Engine
from ebbtide.engines.sglang.versions import SGLANG
from ebbtide.engines.vllm.versions import VLLM
from ebbtide.harness.child import Announce
from ebbtide.harness.reports import Report, installed_version
from ebbtide.ops.library import (
    ARCHITECTURES,
    has_float8,
    has_warpgroup_mma,
    unsupported_device_reason,
)

NO_GPU = "none found; check nvidia-smi and CUDA_VISIBLE_DEVICES, or add --cpu to check without one"
STAGES = 1 + len(kernels.NAMES)  # The engines, and then each kernel.


class Check(NamedTuple):
    name: str
    status: Literal["ok", "note", "failed"]
    detail: str


def run_checks(cpu_only: bool, announce: Announce) -> Report:
    """Gives doctor's report. `announce` is called at most `STAGES` times."""
    checks = [
        Check("ebbtide", "ok", f"{__version__}, compiled for {', '.join(ARCHITECTURES)}"),
        Check("torch", "ok", torch.__version__),
    ]
    if cpu_only:
        checks.append(Check("GPU", "note", "not checked, because of --cpu"))
        usable = [torch.device("cpu")]
    else:
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        found = {gpu: _check_gpu(gpu) for gpu in gpus}
        checks += found.values() or [Check("GPU", "failed", NO_GPU)]
        usable = [gpu for gpu, check in found.items() if check.status == "ok"]
    announce("engines")
    checks += _check_engine(VLLM, "vllm.general_plugins", "VLLM_PLUGINS")
    checks += _check_engine(SGLANG, "sglang.srt.plugins", "SGLANG_PLUGINS")
    for name in kernels.NAMES if usable else ():
        announce(name)
        checks.append(_check_kernel(name, usable[0]))
    passed = all(check.status != "failed" for check in checks)
    return {"passed": passed, "checks": [check._asdict() for check in checks]}


def _check_gpu(device: torch.device) -> Check:
    try:
        gpu = torch.cuda.get_device_properties(device)
    except (RuntimeError, AssertionError) as error:  # CUDA can't open a GPU that the driver lists.
        return Check(f"GPU {device.index}", "failed", str(error))
    name = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
    if problem := unsupported_device_reason(device):
        return Check(f"GPU {device.index}", "failed", f"{name}: {problem}")
    return Check(f"GPU {device.index}", "ok", name)


def _check_engine(engine: Engine, group: str, allow_list: str) -> Iterator[Check]:
    """`group` holds the engine's plugins, and the variable `allow_list` can restrict them."""
    label, plugin = engine.label, f"{engine.label} plugin"
    if not installed_version(engine.package):
        yield Check(label, "note", f"not installed; the `{engine.package}` extra brings it")
        return
    try:
        problem = engine.refusal_reason()
    except Exception as error:  # Importing an engine can raise anything.
        problem = f"it can't be imported: {type(error).__name__}: {error}"
    if problem:
        yield Check(label, "failed", problem)
    else:
        yield Check(label, "ok", f"{engine.version()}, with every name that we rely on")

    if "ebbtide" not in metadata.entry_points(group=group).names:
        yield Check(plugin, "failed", "its entry point is missing; reinstall ebbtide")
    elif "ebbtide" not in os.environ.get(allow_list, "ebbtide").split(","):
        yield Check(plugin, "failed", f"{allow_list} is set and leaves ebbtide out")
    else:
        yield Check(plugin, "ok", "discovered; select it with the flag, or with EBBTIDE=1")


def _check_kernel(name: str, device: torch.device) -> Check:
    on_gpu = device.type == "cuda"
    if name in kernels.ATTENTION and on_gpu and not has_float8(device.index):
        return Check(name, "note", "needs a GPU, and a build, of compute capability 8.9 or newer")
    if name in kernels.SPLIT_STEPS and on_gpu and not has_warpgroup_mma(device.index):
        return Check(name, "note", "engines split states only on Hopper, with a build for it")
    try:
        error = kernels.error(name, device)
    except RuntimeError as failure:
        return Check(name, "failed", str(failure))
    detail = f"error against float64 is {error:.2f} of the limit, on {device}"
    return Check(name, "ok" if error <= 1 else "failed", detail)
