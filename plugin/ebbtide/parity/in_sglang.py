"""One parity run in SGLang."""

import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ebbtide.harness import sglang_engine
from ebbtide.harness.child import Announce
from ebbtide.harness.expectations import Observation
from ebbtide.harness.reports import installed_version
from ebbtide.harness.sglang_engine import SPARE_TOKENS
from ebbtide.parity import workload
from ebbtide.parity.records import Job, Run, Sample


def refuse_options(engine_options: list[str]) -> None:
    sglang_engine.refuse_reserved(engine_options, "parity")


def unusable_reason(config: Any) -> str | None:
    if not installed_version("sglang"):
        return "SGLang isn't installed (the `sglang` extra brings it)"
    return None if torch.cuda.is_available() else "SGLang needs a GPU, and none was found"


def run(job: Job, announce: Announce) -> Run:
    return workload.in_child(_run_here, job, announce, "SGLang")


def server_arguments(job: Job) -> Any:
    return sglang_engine.arguments(
        job.model,
        job.engine_options,
        job.selected,
        max_running_requests=workload.RUNNING_REQUESTS,
        context_length=workload.longest_sequence(job) + SPARE_TOKENS,
        random_seed=0,
    )


class _Server:
    def __init__(self, engine: Any, tables: Path) -> None:
        self.engine, self.tables = engine, tables

    def sample(self, requests: list[workload.Request]) -> tuple[list[Sample], int]:
        """Ignores the requests' seeds, since SGLang has one seed for the whole engine."""
        replies = self._generate([x.prompt for x in requests], [x.length for x in requests])
        samples = []
        for request, reply in zip(requests, replies, strict=True):
            logprobs, tokens, _ = map(list, zip(*reply["output_token_logprobs"], strict=True))
            samples.append(Sample(request.prompt, tokens, logprobs))
        return samples, sum(reply["cached_tokens"] for reply in replies)

    def score(self, texts: list[list[int]]) -> list[float]:
        replies = self._generate(texts, [1] * len(texts), logprob_start_len=0)
        return [entry[0] for reply in replies for entry in reply["input_token_logprobs"][1:]]

    def observe(self, work: Callable[[], object]) -> Observation:
        """Profiles `work` in every scheduler, since pipeline stages have different layers."""
        from ebbtide.harness.sglang_probe import read_tables

        launches: Counter[str] = Counter()
        for profile in sglang_engine.profiles(self.engine, work):
            launches.update(profile.launches)
        return Observation(dict(launches), *read_tables(self.tables))

    def _generate(self, prompts: list[list[int]], lengths: list[int], **options: int) -> list[Any]:
        params = [{"max_new_tokens": n, "temperature": 1.0, "ignore_eos": True} for n in lengths]
        replies = self.engine.generate(
            input_ids=prompts, sampling_params=params, return_logprob=True, **options
        )
        return [reply["meta_info"] for reply in replies]


def _run_here(job: Job, announce: Announce) -> Run:
    announce("starting")
    arguments = server_arguments(job)
    from ebbtide.harness.sglang_probe import run_scheduler

    with tempfile.TemporaryDirectory() as tables:
        probed = partial(run_scheduler, Path(tables)) if job.selected else None
        with sglang_engine.running(arguments, probed) as engine:
            return workload.run(_Server(engine, Path(tables)), job, announce)
