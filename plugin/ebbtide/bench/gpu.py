"""The device that a bench runs on, and its clocks. Tests give the CPU and fake clocks instead."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ebbtide.bench import timing
from ebbtide.harness.reports import CommandError, installed_version
from ebbtide.ops.library import unsupported_device_reason

PACKAGES = ("ebbtide", "torch", "vllm", "flashinfer-python")
HOPPER = (9, 0)


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    device: str = "cuda"
    microseconds_per_call: Callable[..., dict[str, float]] = timing.microseconds_per_call
    host_microseconds: Callable[[timing.Call], float] = timing.host_microseconds
    bandwidth_ceiling: Callable[[bool], float] = timing.bandwidth_ceiling

    @property
    def has_targets(self) -> bool:
        return self.capability == HOPPER


def find_gpu() -> Gpu:
    if not torch.cuda.is_available():
        raise CommandError("bench needs an NVIDIA GPU, and none was found")
    if reason := unsupported_device_reason(torch.device("cuda")):
        raise CommandError(reason)
    return Gpu(torch.cuda.get_device_name(), torch.cuda.get_device_capability())


def versions(*more: str) -> dict[str, str | None]:
    return {name: installed_version(name) for name in (*PACKAGES, *more)}


def require_engine(name: str) -> None:
    if not installed_version(name.lower()):
        raise CommandError(f"{name} isn't installed; the `{name.lower()}` extra brings it")
