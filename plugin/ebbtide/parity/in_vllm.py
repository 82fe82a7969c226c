"""One parity run in vLLM."""

from collections.abc import Callable
from typing import Any

import torch

from ebbtide.harness import probe, vllm_engine
from ebbtide.harness.child import Announce
from ebbtide.harness.expectations import Observation
from ebbtide.harness.reports import installed_version
from ebbtide.parity import workload
from ebbtide.parity.records import Job, Run, Sample


def refuse_options(engine_options: list[str]) -> None:
    vllm_engine.refuse_reserved(engine_options, "parity")


def unusable_reason(config: Any) -> str | None:
    if not installed_version("vllm"):
        return "vLLM isn't installed (the `vllm` extra brings it)"
    return None if torch.cuda.is_available() else "vLLM needs a GPU, and none was found"


def run(job: Job, announce: Announce) -> Run:
    return workload.in_child(_run_here, job, announce, "vLLM")


def _engine_arguments(job: Job) -> Any:
    return vllm_engine.arguments(
        *(job.model, job.engine_options, job.selected),
        max_num_seqs=workload.RUNNING_REQUESTS,
        max_model_len=workload.longest_sequence(job),
    )


class _Server:
    def __init__(self, llm: Any) -> None:
        self.llm = llm

    def sample(self, requests: list[workload.Request]) -> tuple[list[Sample], int]:
        each = [{"max_tokens": x.length, "seed": x.seed, "logprobs": 0} for x in requests]
        replies = self._generate([x.prompt for x in requests], each)
        samples = []
        for request, reply in zip(requests, replies, strict=True):
            answer = reply.outputs[0]
            logprobs = _token_logprobs(answer.token_ids, answer.logprobs)
            samples.append(Sample(request.prompt, list(answer.token_ids), logprobs))
        return samples, sum(reply.num_cached_tokens or 0 for reply in replies)

    def score(self, texts: list[list[int]]) -> list[float]:
        replies = self._generate(texts, [{"max_tokens": 1, "prompt_logprobs": 0}] * len(texts))
        pairs = zip(texts, replies, strict=True)
        return [x for text, reply in pairs for x in _token_logprobs(text, reply.prompt_logprobs)]

    def observe(self, work: Callable[[], object]) -> Observation:
        return probe.observe(self.llm, work)

    def _generate(self, prompts: list[list[int]], each: list[dict[str, int]]) -> list[Any]:
        from vllm import SamplingParams

        params = [SamplingParams(ignore_eos=True, detokenize=False, **own) for own in each]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        return list(self.llm.generate(inputs, params, use_tqdm=False))


def _token_logprobs(tokens: list[int], logprobs: Any) -> list[float]:
    """Picks each token's own log-probability. A prompt's first token has no entry."""
    return [entry[token].logprob for token, entry in zip(tokens, logprobs, strict=True) if entry]


def _run_here(job: Job, announce: Announce) -> Run:
    announce("starting")
    return workload.run(_Server(vllm_engine.start(_engine_arguments(job))), job, announce)
