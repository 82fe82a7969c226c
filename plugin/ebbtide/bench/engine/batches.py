"""Draws a run's requests, and repeats its timed batches."""

import random
from collections.abc import Callable, Iterator
from itertools import cycle

from ebbtide.bench.engine.records import Figure, Job, Workload
from ebbtide.harness.child import Announce

TimeBatch = Callable[[Workload], float]  # It runs one batch, and gives its seconds.


class Requests:
    """Every contender gets the same requests. First tokens differ, so no prefix is shared."""

    def __init__(
        self, text: list[int] | None, vocabulary: int, come_prefilled: bool = False
    ) -> None:
        self._come_prefilled = come_prefilled
        self._text, self._vocabulary, self._rng = text, range(vocabulary), random.Random(0)
        self._firsts: Iterator[int] = cycle(self._rng.sample(self._vocabulary, vocabulary))

    def draw(self, length: int) -> tuple[list[int], int]:
        """A prompt and a seed."""
        rng, rest = self._rng, length - 1
        if self._text is None:
            tokens = rng.choices(self._vocabulary, k=rest)
        else:  # A real model accepts drafts realistically only on real text.
            start = rng.randint(0, len(self._text) - rest)
            tokens = self._text[start : start + rest]
        return [next(self._firsts), *tokens], rng.getrandbits(31)

    def require_full_work(self, workload: Workload, lengths: list[int], cached: int) -> None:
        """Takes the lengths of a batch's answers, and its prompt tokens that were cached."""
        wanted = workload.output_tokens
        if (complete := lengths.count(wanted)) != workload.requests:
            raise RuntimeError(
                f"only {complete} of {workload.requests} requests produced {wanted} tokens"
            )
        if cached and not self._come_prefilled:
            raise RuntimeError(f"{cached} prompt tokens came from the prefix cache")


def time_repeats(
    job: Job, longest: int, time_batch: TimeBatch, announce: Announce
) -> dict[Figure, list[float]]:
    """Each repeat's seconds, for the workloads whose requests have at most `longest` tokens."""
    loads = {figure: load for figure, load in job.workloads.items() if load.length <= longest}
    seconds: dict[Figure, list[float]] = {figure: [] for figure in loads}
    announce("warming up")
    for load in loads.values():
        time_batch(load)
    for repeat in range(job.repeats):
        announce(f"repeat {repeat + 1} of {job.repeats}")
        for figure, load in loads.items():
            seconds[figure].append(time_batch(load))
    return seconds
