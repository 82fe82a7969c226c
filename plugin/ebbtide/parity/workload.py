"""The requests of a parity run, for any serving engine."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ebbtide.harness import child
from ebbtide.harness.child import Announce
from ebbtide.harness.expectations import Observation
from ebbtide.harness.reports import CommandError
from ebbtide.parity.records import SHORTEST_PROMPT, Job, Run, Sample

SHORTEST_ANSWER, LONGEST_ANSWER = 128, 384
FOLLOW_UP = 8  # tokens of text that a second turn adds after the first turn's answer
PROFILED_PROMPT = 80  # long enough to be run in chunks
RUNNING_REQUESTS = 32  # fewer than are sent, so that prefills keep joining decodes


class Request(NamedTuple):
    prompt: list[int]
    length: int  # of its answer
    seed: int = 0


class Server(Protocol):
    def sample(self, requests: list[Request]) -> tuple[list[Sample], int]:
        """The answers, and how many of the prompts' tokens were cached."""

    def score(self, texts: list[list[int]]) -> list[float]:
        """The log-probability of every token but each text's first, without the prefix cache."""

    def observe(self, work: Callable[[], object]) -> Observation:
        """Profiles `work`, and reads the engine's start-up table."""


def longest_sequence(job: Job) -> int:
    """The context length that holds two turns, and the one token that rescoring samples."""
    return job.longest_prompt + 2 * LONGEST_ANSWER + FOLLOW_UP + 1


def in_child(
    run_here: Callable[[Job, Announce], Run], job: Job, announce: Announce, engine: str
) -> Run:
    try:
        return child.run(run_here, job, announce)
    except child.Failure as failure:
        which = "with" if job.selected else "without"
        raise CommandError(f"{engine} failed {which} ebbtide:\n{failure.log}") from None


def run(server: Server, job: Job, announce: Announce) -> Run:
    """Samples two turns, scores the text, rescores if asked to, and profiles a few batches."""
    result, rng = Run(), random.Random(0)

    def stretch(length: int) -> list[int]:
        start = rng.randint(0, len(job.text) - length)
        return job.text[start : start + length]

    def sample(prompts: list[list[int]]) -> None:
        """Pairs of answers add up to the same length, so the total is known in advance."""
        lengths = [rng.randint(SHORTEST_ANSWER, LONGEST_ANSWER) for _ in prompts[::2]]
        lengths += [SHORTEST_ANSWER + LONGEST_ANSWER - length for length in lengths]
        pairs = zip(prompts, lengths, strict=True)
        samples, cached = server.sample([Request(*pair, rng.getrandbits(31)) for pair in pairs])
        result.samples += samples
        result.cached_tokens += cached

    announce("sampling")
    per_turn = 2 * math.ceil(job.tokens / 2 / (SHORTEST_ANSWER + LONGEST_ANSWER))
    sample([stretch(rng.randint(SHORTEST_PROMPT, job.longest_prompt)) for _ in range(per_turn)])
    announce("sampling second turns")  # These extend the first, so the prefix cache can hit.
    sample([first.prompt + first.tokens + stretch(FOLLOW_UP) for first in result.samples])

    announce("perplexity")
    result.text_logprobs = server.score(job.windows())

    if job.to_rescore is not None:
        announce("rescoring")
        result.rescored = [_rescore(server, each) for each in (job.to_rescore, result.samples)]

    short = [
        Request(stretch(min(PROFILED_PROMPT, job.longest_prompt)), 2 + n % 7) for n in range(48)
    ]
    # Some kernels need a long prefill. Reversing the prompt keeps it out of the prefix cache.
    uncached = Request(stretch(job.longest_prompt)[::-1], 1)
    result.kernels, result.expectations, result.notes = server.observe(
        lambda: (server.sample(short), server.sample([uncached]))
    )
    return result


def _rescore(server: Server, samples: list[Sample]) -> list[float]:
    """The log-probability of each sampled token, when its whole sequence is a prompt."""
    scores = server.score([sample.prompt + sample.tokens for sample in samples])
    answers, end = [], 0
    for sample in samples:
        end += len(sample.prompt) + len(sample.tokens) - 1
        answers += scores[end - len(sample.tokens) : end]
    if end != len(scores):
        raise RuntimeError(f"the engine scored {len(scores)} of {end} prompt tokens")
    return answers
