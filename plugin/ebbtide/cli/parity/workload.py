"""The requests of a parity run, for any serving engine."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ebbtide.cli import child
from ebbtide.cli.child import Announce
from ebbtide.cli.output import CommandError
from ebbtide.cli.parity.records import SHORTEST_PROMPT, Job, Run, Sample

SHORTEST_ANSWER, LONGEST_ANSWER = 128, 384
FOLLOW_UP = 8  # tokens of text between an answer and the next one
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
        """The log-probability of every token but each text's first."""

    def launches(self, work: Callable[[], object]) -> dict[str, int]: ...

    def notes(self) -> list[str]: ...


def longest_sequence(job: Job) -> int:
    return job.longest_prompt + 2 * LONGEST_ANSWER + FOLLOW_UP


def in_child(
    run_here: Callable[[Job, Announce], Run], job: Job, announce: Announce, engine: str
) -> Run:
    try:
        return child.run(run_here, job, announce)
    except child.Failure as failure:
        which = "with" if job.selected else "without"
        raise CommandError(f"{engine} failed {which} ebbtide:\n{failure.log}") from None


def run(server: Server, job: Job, announce: Announce) -> Run:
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
    announce("sampling second turns")  # which the prefix cache can serve
    sample([first.prompt + first.tokens + stretch(FOLLOW_UP) for first in result.samples])

    announce("perplexity")
    result.text_logprobs = server.score(job.windows())

    short = [
        Request(stretch(min(PROFILED_PROMPT, job.longest_prompt)), 2 + n % 7) for n in range(48)
    ]
    result.kernels = server.launches(lambda: server.sample(short))
    result.notes = server.notes()
    return result
