"""Times one contender in one scenario in SGLang. This runs in a child process."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ebbtide.bench.engine.batches import Requests, TimeBatch, time_repeats
from ebbtide.bench.engine.records import (
    CAPACITY_TOKENS,
    DRAFTS,
    STEP_FIGURES,
    SYNTHETIC_ACCEPTANCE,
    Contender,
    Figure,
    Job,
    Run,
    Scenario,
    Workload,
)
from ebbtide.harness import sglang_engine
from ebbtide.harness.child import Announce
from ebbtide.harness.probe import Profile
from ebbtide.harness.reports import CommandError
from ebbtide.harness.sglang_engine import SPARE_TOKENS

MTP = {
    "speculative_algorithm": "NEXTN",
    "speculative_num_steps": DRAFTS,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 1 + DRAFTS,
}
SET_BY_THE_RUN = (*MTP, "enable_linear_replayssm", "enable_linear_replayssm_spec")


def run(job: Job, announce: Announce) -> Run:
    _set_environment(job)
    announce("starting")
    began = time.perf_counter()
    arguments = server_arguments(job)
    from sglang.srt.managers.scheduler import run_scheduler_process

    from ebbtide.harness import sglang_probe, sglang_steps

    with tempfile.TemporaryDirectory() as tables, tempfile.TemporaryDirectory() as steps:
        scheduler = run_scheduler_process
        if job.contender is Contender.EBBTIDE:
            scheduler = partial(sglang_probe.run_scheduler, Path(tables))
        scheduler = partial(sglang_steps.run_scheduler, Path(steps), scheduler)
        with sglang_engine.running(arguments, scheduler) as engine:
            startup_seconds = time.perf_counter() - began
            server = _Server(engine, job)
            longest = engine.tokenizer_manager.model_config.context_len - SPARE_TOKENS
            seconds = time_repeats(job, longest, server.time_batch, announce)
            announce("profiling")
            step_microseconds, profile = server.time_steps(Path(steps))
            info = engine.get_server_info()
            pool_tokens, page_tokens = info["max_total_num_tokens"], info["page_size"]
            admitted = info["internal_states"][0]["effective_max_running_requests_per_dp"]
            return Run(
                startup_seconds=startup_seconds,
                seconds=seconds,
                step_microseconds=step_microseconds,
                requests_that_fit=min(admitted, pool_tokens / CAPACITY_TOKENS),
                cache_blocks=pool_tokens // page_tokens,
                block_tokens=page_tokens,
                profile=profile,
                notes=sglang_probe.read_tables(Path(tables))[1],
            )


@contextmanager
def batch_timer(job: Job) -> Iterator[TimeBatch]:
    """Starts the engine, for a caller that decides when it runs each batch."""
    _set_environment(job)
    with sglang_engine.running(server_arguments(job), None) as engine:
        yield _Server(engine, job).time_batch


def _set_environment(job: Job) -> None:
    if job.has_drafts and job.random_weights:
        os.environ["SGLANG_SIMULATE_ACC_LEN"] = str(SYNTHETIC_ACCEPTANCE[job.stock])


def server_arguments(job: Job) -> Any:
    length = job.workload.length + SPARE_TOKENS
    defaults: dict[str, object] = {
        "max_running_requests": job.workload.requests,
        "context_length": max(CAPACITY_TOKENS + SPARE_TOKENS, length),
        "random_seed": 0,
    }
    if job.scenario is Scenario.PROMPT:
        defaults["kv_cache_dtype"] = "fp8_e4m3"
    if job.random_weights:
        defaults |= {"load_format": "dummy", "skip_tokenizer_init": True}
    arguments = partial(
        sglang_engine.arguments, job.model, job.engine_options, job.contender is Contender.EBBTIDE
    )
    given = arguments(**defaults)
    for name in SET_BY_THE_RUN:
        if getattr(given, name):
            option = "--" + name.replace("_", "-")
            raise CommandError(f"bench engine sets ReplaySSM and speculation itself; drop {option}")
    if given.context_length < length:
        raise CommandError(f"--context-length must be at least {length} for these requests")
    if job.has_drafts:
        defaults |= MTP
    if job.contender is Contender.REPLAYSSM:
        defaults |= _replayssm_options(job)
    return arguments(**defaults)


def _replayssm_options(job: Job) -> dict[str, object]:
    if job.has_drafts:  # Mamba-2's runs only on FlashInfer.
        backend = {"mamba_backend": "flashinfer"} if job.is_mamba else {}
        return {"enable_linear_replayssm_spec": True, **backend}
    # It refuses the radix cache's default strategy, and the other one gives up overlap scheduling.
    return {"enable_linear_replayssm": True, "disable_radix_cache": True}


class _Server:
    def __init__(self, engine: Any, job: Job) -> None:
        self._engine, self._job = engine, job
        self._requests = Requests(job.text, engine.tokenizer_manager.model_config.vocab_size)
        engine.freeze_gc()  # SGLang's server does this too, so that no full collection stalls it.

    def time_batch(self, workload: Workload, ids: list[str] | None = None) -> float:
        prompts = [self._requests.draw(workload.input_tokens)[0] for _ in range(workload.requests)]
        greedy = {"temperature": 0, "max_new_tokens": workload.output_tokens, "ignore_eos": True}
        began = time.perf_counter()
        replies = self._engine.generate(input_ids=prompts, sampling_params=greedy, rid=ids)
        seconds = time.perf_counter() - began

        lengths = [reply["meta_info"]["completion_tokens"] for reply in replies]
        cached = sum(reply["meta_info"]["cached_tokens"] for reply in replies)
        self._requests.require_full_work(workload, lengths, cached)
        return seconds

    def time_steps(self, folder: Path) -> tuple[dict[Figure, float], Profile]:
        """A step's host and GPU time for each workload that has steps, and the main profile."""
        from ebbtide.harness import sglang_steps

        def run_timed(load: Workload) -> None:
            self.time_batch(load, [sglang_steps.timed_request_id() for _ in range(load.requests)])

        microseconds, profiles = {}, {}
        for figure, (host, gpu) in STEP_FIGURES.items():
            if not (load := self._job.workloads.get(figure)):
                continue
            profiles[figure] = sglang_engine.profiles(self._engine, partial(run_timed, load))[0]
            count = len(sglang_steps.take(folder))
            for _ in range(self._job.repeats):  # The profiler would slow the host.
                run_timed(load)
            steps = sglang_steps.take(folder)
            if decodes := [step.host_microseconds for step in steps if step.is_decode]:
                microseconds[host] = statistics.median(decodes)
                microseconds[gpu] = sum(profiles[figure].microseconds.values()) / count
        return microseconds, profiles[Figure.SPEED]
