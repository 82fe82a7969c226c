"""One parity run in vLLM."""

import math
import random
from typing import Any

import torch

from ebbtide.cli import child, probe, vllm_engine
from ebbtide.cli.child import Announce
from ebbtide.cli.output import CommandError, installed_version
from ebbtide.cli.parity.records import SHORTEST_PROMPT, Job, Run, Sample

SHORTEST_ANSWER, LONGEST_ANSWER = 128, 384
FOLLOW_UP = 8  # tokens of text between an answer and the next one
PROFILED_PROMPT = 80  # long enough to be run in chunks


def require_usable(engine_options: list[str]) -> None:
    if not installed_version("vllm"):
        raise CommandError(
            "vLLM isn't installed; add the `vllm` extra or use --engine transformers"
        )
    if not torch.cuda.is_available():
        raise CommandError("vLLM needs a GPU, and none was found; use --engine transformers")
    vllm_engine.refuse_reserved(engine_options, "parity")


def run(job: Job, announce: Announce) -> Run:
    try:
        return child.run(_run_here, job, announce)
    except child.Failure as failure:
        which = "with" if job.selected else "without"
        raise CommandError(f"vLLM failed {which} ebbtide:\n{failure.log}") from None


def _engine_arguments(job: Job) -> Any:
    # Fewer rows than requests, so that prefills keep joining decodes in mixed batches.
    longest = job.longest_prompt + 2 * LONGEST_ANSWER + FOLLOW_UP
    return vllm_engine.arguments(
        job.model, job.engine_options, job.selected, max_num_seqs=32, max_model_len=longest
    )


def _generate(llm: Any, prompts: list[list[int]], each: list[dict[str, int]]) -> list[Any]:
    from vllm import SamplingParams

    params = [SamplingParams(ignore_eos=True, detokenize=False, **own) for own in each]
    return list(llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False))


def _sample(llm: Any, prompts: list[list[int]], rng: random.Random, result: Run) -> None:
    """Pairs of answers add up to the same length, so the total is known in advance."""
    lengths = [rng.randint(SHORTEST_ANSWER, LONGEST_ANSWER) for _ in prompts[::2]]
    lengths += [SHORTEST_ANSWER + LONGEST_ANSWER - length for length in lengths]
    each = [{"max_tokens": n, "seed": rng.getrandbits(31), "logprobs": 0} for n in lengths]
    for prompt, request in zip(prompts, _generate(llm, prompts, each), strict=True):
        answer = request.outputs[0]
        logprobs = _of_tokens(answer.token_ids, answer.logprobs)
        result.samples.append(Sample(prompt, list(answer.token_ids), logprobs))
        result.cached_tokens += request.num_cached_tokens or 0


def _of_tokens(tokens: list[int], logprobs: Any) -> list[float]:
    return [entry[token].logprob for token, entry in zip(tokens, logprobs, strict=True) if entry]


def _run_here(job: Job, announce: Announce) -> Run:
    announce("starting")
    llm, result, rng = vllm_engine.start(_engine_arguments(job)), Run(), random.Random(0)

    def stretch(length: int) -> list[int]:
        start = rng.randint(0, len(job.text) - length)
        return job.text[start : start + length]

    announce("sampling")
    pairs_per_turn = math.ceil(job.tokens / 2 / (SHORTEST_ANSWER + LONGEST_ANSWER))
    prompts = [
        stretch(rng.randint(SHORTEST_PROMPT, job.longest_prompt)) for _ in range(2 * pairs_per_turn)
    ]
    _sample(llm, prompts, rng, result)
    announce("sampling second turns")  # which the prefix cache can serve
    turns = [first.prompt + first.tokens + stretch(FOLLOW_UP) for first in result.samples]
    _sample(llm, turns, rng, result)

    announce("perplexity")
    windows = job.windows()
    scored = _generate(llm, windows, [{"max_tokens": 1, "prompt_logprobs": 0}] * len(windows))
    for window, request in zip(windows, scored, strict=True):
        result.text_logprobs += _of_tokens(window, request.prompt_logprobs)

    each = [{"max_tokens": 2 + n % 7} for n in range(48)]
    prompts = [stretch(min(PROFILED_PROMPT, job.longest_prompt)) for _ in each]
    result.kernels = probe.profile(llm, lambda: _generate(llm, prompts, each)).launches
    result.notes = probe.notes(llm)
    return result
