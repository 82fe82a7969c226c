"""Looks inside vLLM's workers: what runs on the GPU, and what ebbtide left to the engine."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ebbtide.vllm import startup


class Profile(NamedTuple):
    """By kernel name, without template arguments."""

    launches: dict[str, int]
    microseconds: dict[str, float]


def kernel_name(signature: str) -> str:
    name = signature.removeprefix("void ").replace("(anonymous namespace)::", "")
    return name.partition("<")[0].partition("(")[0]


class Probe:
    """A vLLM worker extension."""

    vllm_config: Any

    def ebbtide_start_profile(self) -> None:
        torch.cuda.synchronize()
        self._ebbtide_profile = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CUDA]
        )
        self._ebbtide_profile.start()

    def ebbtide_stop_profile(self) -> tuple[dict[str, int], dict[str, float]]:
        torch.cuda.synchronize()
        self._ebbtide_profile.stop()
        launches: Counter[str] = Counter()
        microseconds: dict[str, float] = {}
        for event in self._ebbtide_profile.key_averages():
            if event.device_time_total:
                name = kernel_name(event.key)
                launches[name] += event.count
                microseconds[name] = microseconds.get(name, 0) + event.device_time_total
        return dict(launches), microseconds

    def ebbtide_notes(self) -> list[str]:
        parts = startup.parts(self.vllm_config)
        return [f"{part.name}: {part.why_not_ours}" for part in parts if part.why_not_ours]


def profile(llm: Any, work: Callable[[], object]) -> Profile:
    """What the first worker's GPU runs during `work`."""
    llm.collective_rpc("ebbtide_start_profile")
    work()
    return Profile(*llm.collective_rpc("ebbtide_stop_profile")[0])


def notes(llm: Any) -> list[str]:
    return llm.collective_rpc("ebbtide_notes")[0]


def our_launches(launches: Mapping[str, int]) -> int:
    return sum(count for name, count in launches.items() if "ebbtide::" in name)
