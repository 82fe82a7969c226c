"""Looks inside vLLM's workers: what runs on the GPU, and what ebbtide left to the engine."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ebbtide.engines.vllm import startup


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
    model_runner: Any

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

    def ebbtide_start_timing_host(self) -> None:
        """Each step then begins on an idle GPU, so that none of its time is spent waiting."""
        runner, steps = self.model_runner, list[float]()
        execute, sample = runner.execute_model, runner.sample_tokens

        def timed(method: Callable[..., object], *args: object, **kwargs: object) -> object:
            if method is execute:
                torch.cuda.synchronize()
                steps.append(0.0)
            began = time.perf_counter()
            result = method(*args, **kwargs)
            steps[-1] += time.perf_counter() - began
            return result

        runner.execute_model, runner.sample_tokens = partial(timed, execute), partial(timed, sample)
        self._ebbtide_steps = steps

    def ebbtide_stop_timing_host(self) -> float:
        del self.model_runner.execute_model, self.model_runner.sample_tokens
        return statistics.median(self._ebbtide_steps) * 1e6

    def ebbtide_notes(self) -> list[str]:
        parts = startup.parts(self.vllm_config)
        return [f"{part.name}: {part.why_not_ours}" for part in parts if part.why_not_ours]


def profile(llm: Any, work: Callable[[], object]) -> Profile:
    """What the first worker's GPU runs during `work`."""
    llm.collective_rpc("ebbtide_start_profile")
    work()
    return Profile(*llm.collective_rpc("ebbtide_stop_profile")[0])


def host_microseconds(llm: Any, work: Callable[[], object], repeats: int) -> float:
    """How long the median step of `work` keeps the first worker's CPU."""
    llm.collective_rpc("ebbtide_start_timing_host")
    for _ in range(repeats):
        work()
    return llm.collective_rpc("ebbtide_stop_timing_host")[0]


def notes(llm: Any) -> list[str]:
    return llm.collective_rpc("ebbtide_notes")[0]


def our_launches(launches: Mapping[str, int]) -> int:
    return sum(count for name, count in launches.items() if "ebbtide::" in name)
