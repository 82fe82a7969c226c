"""Times one contender in one scenario. This runs in a child process."""

import copy
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ebbtide.bench.engine.batches import Requests, TimeBatch, time_repeats
from ebbtide.bench.engine.records import (
    CAPACITY_TOKENS,
    CONNECTORS,
    DRAFTS,
    MTP,
    SYNTHETIC_MTP,
    Contender,
    Figure,
    Job,
    Run,
    Scenario,
    Workload,
)
from ebbtide.harness import probe, vllm_engine
from ebbtide.harness.child import Announce
from ebbtide.harness.reports import CommandError

# vLLM would fill the GPU with cache, and the profiler needs memory too.
GPU_MEMORY_UTILIZATION = 0.9
# A plain step of 128 requests can be shorter than vLLM's host work for it. This runs the scheduler
# beside the worker and a step further ahead, so that the GPU is what gets timed.
PIPELINED_HOST = {"distributed_executor_backend": "mp", "async_scheduling_depth": 3}
SET_BY_THE_RUN = ("use_replayssm", "speculative_config", "spec_method", "spec_model", "spec_tokens")


def run(job: Job, announce: Announce) -> Run:
    _set_environment(job)
    announce("starting")
    began = time.perf_counter()
    llm = vllm_engine.start(engine_arguments(job))
    startup_seconds = time.perf_counter() - began
    core = llm.llm_engine.engine_core.engine_core
    config, cache = core.vllm_config, core.scheduler.kv_cache_config
    fit = requests_that_fit(config, cache)

    come_prefilled = job.scenario is Scenario.DECODE_SERVER
    if come_prefilled:
        probe.skip_connector_fills(llm)
    requests = Requests(job.text, llm.model_config.get_vocab_size(), come_prefilled)
    time_batch = partial(_time_batch, llm, requests)
    seconds = time_repeats(job, config.model_config.max_model_len, time_batch, announce)
    announce("profiling")
    run_batch, steps = partial(time_batch, job.workload), {}
    if job.scenario is not Scenario.PROMPT:
        steps[Figure.HOST] = probe.host_microseconds(llm, run_batch, job.repeats)
    return Run(
        startup_seconds=startup_seconds,
        seconds=seconds,
        step_microseconds=steps,
        requests_that_fit=fit,
        cache_blocks=cache.num_blocks,
        block_tokens=config.cache_config.block_size,
        profile=probe.profile(llm, run_batch),
        notes=probe.notes(llm),
    )


@contextmanager
def batch_timer(job: Job) -> Iterator[TimeBatch]:
    """Starts the engine, for a caller that decides when it runs each batch."""
    _set_environment(job)
    llm = vllm_engine.start(engine_arguments(job))
    draw = partial(Requests, job.text, llm.model_config.get_vocab_size(), job.same_prompts)
    requests = draw()
    yield lambda workload: _time_batch(llm, draw() if job.same_prompts else requests, workload)


def _set_environment(job: Job) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The scheduler has the cache's size.
    if job.tuned_settings:
        os.environ.setdefault("VLLM_TUNED_CONFIG_FOLDER", job.tuned_settings)
    _share_triton_cache()


def _share_triton_cache() -> None:
    """vLLM has a cache for each configuration, so each side would compile and tune the same."""
    from vllm import envs

    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(envs.VLLM_CACHE_ROOT, "triton"))


def engine_arguments(job: Job) -> Any:
    length = job.workload.length
    defaults: dict[str, object] = {
        "max_num_seqs": job.workload.requests,
        "max_model_len": max(CAPACITY_TOKENS, length + DRAFTS + 1),
        "gpu_memory_utilization": GPU_MEMORY_UTILIZATION,
        "language_model_only": True,
        "disable_log_stats": True,
    }
    if job.scenario is Scenario.PLAIN:
        defaults |= PIPELINED_HOST
    if job.scenario is Scenario.PROMPT:
        defaults["kv_cache_dtype"] = "fp8"
    if job.random_weights:
        defaults |= {"load_format": "dummy", "skip_tokenizer_init": True}
    selected = job.contender is Contender.EBBTIDE
    arguments = vllm_engine.arguments(job.model, job.engine_options, selected, **defaults)
    for name in SET_BY_THE_RUN:
        if getattr(arguments, name):
            option = "--" + name.replace("_", "-")
            raise CommandError(f"bench engine sets ReplaySSM and speculation itself; drop {option}")
    if 0 < (arguments.max_model_len or 0) < length:
        raise CommandError(f"--max-model-len is too short for requests of {length} tokens")

    arguments.use_replayssm = job.contender is Contender.REPLAYSSM
    if job.scenario in CONNECTORS:
        arguments.kv_transfer_config = _transfer_config(job.scenario, arguments)
    if job.has_drafts:
        arguments.speculative_config = dict(SYNTHETIC_MTP if job.random_weights else MTP)
    return arguments


def _transfer_config(scenario: Scenario, arguments: Any) -> Any:
    from vllm.config import KVTransferConfig

    if arguments.kv_transfer_config or arguments.kv_offloading_size:
        raise CommandError(
            f"{scenario} has its own KV connector; to time yours, use --scenario mtp"
        )
    name, options = CONNECTORS[scenario]
    return KVTransferConfig(
        kv_connector=name, kv_role="kv_both", kv_connector_extra_config=dict(options)
    )


def requests_that_fit(config: Any, cache: Any) -> float:
    """The "maximum concurrency" that vLLM logs, at our length in place of `max_model_len`."""
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    config = copy.copy(config)
    config.model_config = copy.copy(config.model_config)
    config.model_config.max_model_len = CAPACITY_TOKENS
    return get_max_concurrency_for_kv_cache_config(config, cache)


def _time_batch(llm: Any, requests: Requests, workload: Workload) -> float:
    from vllm import SamplingParams

    batch = [requests.draw(workload.input_tokens) for _ in range(workload.requests)]
    wanted = workload.output_tokens
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in batch]
    # Synthetic acceptance draws from a request's seed, so contenders accept the same drafts.
    greedy = {"temperature": 0, "max_tokens": wanted, "ignore_eos": True, "detokenize": False}
    params = [SamplingParams(**greedy, seed=seed) for _, seed in batch]
    began = time.perf_counter()
    answers = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began

    lengths = [len(answer.outputs[0].token_ids) for answer in answers]
    cached = sum(answer.num_cached_tokens or 0 for answer in answers)
    requests.require_full_work(workload, lengths, cached)
    return seconds
