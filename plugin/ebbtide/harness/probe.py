"""Looks inside vLLM's workers: what runs on the GPU, and what ebbtide left to the engine."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ebbtide.engines.vllm import startup
from ebbtide.harness import expectations


class Profile(NamedTuple):
    """Launch counts and GPU time, keyed by `kernel_name`."""

    launches: dict[str, int]
    microseconds: dict[str, float]


def kernel_name(signature: str) -> str:
    name = signature.removeprefix("void ").replace("(anonymous namespace)::", "")
    suffix = expectations.SPLIT_SUFFIX if "ebbtide::log::Split" in name else ""
    return name.partition("<")[0].partition("(")[0] + suffix


class Probe:
    """A vLLM worker extension. vLLM mixes it into the worker, hence the prefix on its names."""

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
        """Times each step on the CPU. A sync comes first, so no step waits for the one before."""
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

    def ebbtide_skip_connector_fills(self) -> None:
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        get_kv_transfer_group().connector_worker.start_fill_kv = lambda metadata: None

    def ebbtide_expectations(self) -> list[expectations.Expectation]:
        return expectations.from_table(startup.parts(self.vllm_config), {})

    def ebbtide_notes(self) -> list[str]:
        parts = startup.parts(self.vllm_config)
        return [f"{part.name}: {part.fallback_reason}" for part in parts if part.fallback_reason]


def profile(llm: Any, work: Callable[[], object]) -> Profile:
    """What the first worker's GPU runs during `work`."""
    llm.collective_rpc("ebbtide_start_profile")
    work()
    return Profile(*llm.collective_rpc("ebbtide_stop_profile")[0])


def observe(llm: Any, work: Callable[[], object]) -> expectations.Observation:
    """Profiles `work` in every worker, since pipeline stages have different layers."""
    llm.collective_rpc("ebbtide_start_profile")
    work()
    launches: Counter[str] = Counter()
    for own, _ in llm.collective_rpc("ebbtide_stop_profile"):
        launches.update(own)
    expected = [
        expectations.Expectation(*x)
        for own in llm.collective_rpc("ebbtide_expectations")
        for x in own
    ]
    reasons = [note for own in llm.collective_rpc("ebbtide_notes") for note in own]
    return expectations.Observation(dict(launches), expected, list(dict.fromkeys(reasons)))


def host_microseconds(llm: Any, work: Callable[[], object], repeats: int) -> float:
    """The first worker's CPU time for the median step of `work`."""
    llm.collective_rpc("ebbtide_start_timing_host")
    for _ in range(repeats):
        work()
    return llm.collective_rpc("ebbtide_stop_timing_host")[0]


def skip_connector_fills(llm: Any) -> None:
    """Stops `DecodeBenchConnector` from filling each request's pages.

    It stalls the worker for every layer of every request, which a real transfer doesn't.
    """
    llm.collective_rpc("ebbtide_skip_connector_fills")


def notes(llm: Any) -> list[str]:
    """A line for each part that the first worker leaves to vLLM, with the reason."""
    return llm.collective_rpc("ebbtide_notes")[0]


def our_launches(launches: Mapping[str, int]) -> int:
    return sum(count for name, count in launches.items() if "ebbtide::" in name)
