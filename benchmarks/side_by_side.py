"""Times one request, and prompts, in two engines that are up at once and take turns at each batch.

The CPU limits these workloads, and on a shared machine its speed changes by more between two starts
of an engine than ebbtide changes it. Neighbouring batches share most of that drift. It fails if
ebbtide misses a target. Both engines must fit on the GPU, so their caches are small.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from ebbtide.bench.engine import in_sglang, in_vllm, model_shapes, records, tuning, verdict
from ebbtide.bench.engine.batches import TimeBatch
from ebbtide.bench.engine.records import PROMPTS, Contender, Figure, Job, Scenario, Workload
from ebbtide.harness import child

FIGURES = (Figure.ONE_REQUEST, Figure.PROMPTS)
SMALL_CACHES = {
    Contender.VLLM: ["--kv-cache-memory-bytes=11G", "--gpu-memory-utilization=0.1"],
    Contender.SGLANG: ["--max-total-tokens=40000", "--max-mamba-cache-size=88"],
}
WARM_UPS = 2


def jobs_for(stock: Contender, shape: str, scenario: Scenario, folder: Path) -> list[Job]:
    """Ours, and then the stock engine's."""
    model, workload = str(model_shapes.write_config(shape, folder)), Workload(PROMPTS.requests)
    common = model, None, workload, 1, SMALL_CACHES[stock], scenario
    return [tuning.tuned(Job(*common, side, stock=stock)) for side in (Contender.EBBTIDE, stock)]


def serve(job: Job, parent: Connection) -> None:
    """Runs in a child process, and times each workload that it receives."""
    os.environ.update(child.UNSELECTED)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    engine = in_sglang if job.stock is Contender.SGLANG else in_vllm
    with engine.batch_timer(job) as time_batch, suppress(EOFError):
        while True:
            parent.send(time_batch(parent.recv()))


@contextmanager
def started(job: Job) -> Iterator[TimeBatch]:
    """The engine starts in the background, and the first batch waits for it."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(job, theirs))
    process.start()
    theirs.close()

    def time_batch(workload: Workload) -> float:
        ours.send(workload)
        return float(ours.recv())

    with ours:
        yield time_batch
    process.join()


@contextmanager
def warmed_up(job: Job) -> Iterator[TimeBatch]:
    with started(job) as time_batch:
        for figure in FIGURES * WARM_UPS:
            time_batch(job.workloads[figure])
        yield time_batch


def in_turns(
    sides: Sequence[TimeBatch], workload: Workload, pairs: int
) -> Iterator[tuple[float, float]]:
    """The two sides' seconds, for each pair. They take turns to go first."""
    for pair in range(pairs):
        seconds = {side: sides[side](workload) for side in ((1, 0) if pair % 2 else (0, 1))}
        yield seconds[0], seconds[1]


def gains(sides: Sequence[TimeBatch], workload: Workload, pairs: int) -> list[float]:
    """The second side's time over the first's, for each pair."""
    return [second / first for first, second in in_turns(sides, workload, pairs)]


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% confidence interval of the median, from order statistics."""
    ordered = sorted(values)
    left_out = max(0, math.floor((len(values) - 1 - 1.96 * math.sqrt(len(values))) / 2))
    return ordered[left_out], ordered[-1 - left_out]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=records.STOCK, default="vllm")
    parser.add_argument("--shape", choices=model_shapes.SHAPES, default=model_shapes.DEFAULT)
    parser.add_argument("--scenario", choices=["plain", "mtp"], default="mtp")
    parser.add_argument("--pairs", type=int, default=60)
    options = parser.parse_args()
    stock, scenario = records.STOCK[options.engine], Scenario(options.scenario)
    targets, missed = verdict.TARGETS[stock].get(options.shape, {}), False
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        jobs = jobs_for(stock, options.shape, scenario, Path(folder))
        # One after the other, so that the second reuses the kernels that the first has tuned.
        sides = [stack.enter_context(warmed_up(job)) for job in jobs]
        for figure in FIGURES:
            ratios = gains(sides, jobs[0].workloads[figure], options.pairs)
            gain, (low, high) = statistics.median(ratios), median_interval(ratios)
            print(f"{figure}: {gain:.3f}x, from {low:.3f} to {high:.3f}", flush=True)
            missed |= gain < targets.get((scenario, figure, stock), (0,))[0]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
