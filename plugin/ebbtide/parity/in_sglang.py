"""One parity run in SGLang."""

import argparse
import gzip
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from ebbtide.harness.child import Announce
from ebbtide.harness.expectations import Observation
from ebbtide.harness.probe import kernel_name
from ebbtide.harness.reports import CommandError, installed_version
from ebbtide.parity import workload
from ebbtide.parity.records import SHORTEST_PROMPT, Job, Run, Sample

SPARE_TOKENS = 64  # SGLang keeps some of its context for drafts
PHASES = ("prefill_attention_backend", "decode_attention_backend")


def refuse_options(engine_options: list[str]) -> None:
    if any(option.rpartition("=")[2].lower() == "ebbtide" for option in engine_options):
        raise CommandError("parity selects ebbtide itself, where needed; drop that option")


def unusable_reason(config: Any) -> str | None:
    if not installed_version("sglang"):
        return "SGLang isn't installed (the `sglang` extra brings it)"
    return None if torch.cuda.is_available() else "SGLang needs a GPU, and none was found"


def run(job: Job, announce: Announce) -> Run:
    return workload.in_child(_run_here, job, announce, "SGLang")


def server_arguments(job: Job) -> Any:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    parser = _Parser()
    ServerArgs.add_cli_args(parser)
    parser.set_defaults(
        max_running_requests=workload.RUNNING_REQUESTS,
        context_length=workload.longest_sequence(job) + SPARE_TOKENS,
        random_seed=0,
    )
    parsed = parser.parse_args([*job.engine_options, "--model-path", job.model])
    if job.selected:  # The user's attention backend moves to the options for each phase.
        for phase in PHASES:
            setattr(parsed, phase, getattr(parsed, phase) or parsed.attention_backend)
        parsed.attention_backend = "ebbtide"
    return ServerArgs.from_cli_args(parsed)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"SGLang refuses the options: {message}")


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
        from ebbtide.parity.sglang_probe import read_tables

        launches: Counter[str] = Counter()
        with tempfile.TemporaryDirectory() as folder:
            self.engine.start_profile(output_dir=folder, activities=["GPU"], with_stack=False)
            work()
            self.engine.stop_profile()
            # A request passes through every pipeline stage, so each has then written its trace.
            self._generate([[0] * SHORTEST_PROMPT], [1])
            for file in Path(folder).glob("*.gz"):
                events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
                launches.update(kernel_name(x["name"]) for x in events if x.get("cat") == "kernel")
        return Observation(dict(launches), *read_tables(self.tables))

    def _generate(self, prompts: list[list[int]], lengths: list[int], **options: int) -> list[Any]:
        params = [{"max_new_tokens": n, "temperature": 1.0, "ignore_eos": True} for n in lengths]
        replies = self.engine.generate(
            input_ids=prompts, sampling_params=params, return_logprob=True, **options
        )
        return [reply["meta_info"] for reply in replies]


def _run_here(job: Job, announce: Announce) -> Run:
    from sglang.srt.entrypoints.engine import Engine

    announce("starting")
    arguments = server_arguments(job)
    from ebbtide.parity.sglang_probe import run_scheduler

    with tempfile.TemporaryDirectory() as tables:

        class ProbedEngine(Engine):
            run_scheduler_process_func = staticmethod(partial(run_scheduler, Path(tables)))

        engine = (ProbedEngine if job.selected else Engine)(server_args=arguments)
        try:
            return workload.run(_Server(engine, Path(tables)), job, announce)
        finally:
            engine.shutdown()
