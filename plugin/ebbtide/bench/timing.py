"""Times GPU work in CUDA graphs, with a cold L2 cache."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]
ROUNDS = 11
FLUSH_BYTES = 512 << 20
SETTLING_BYTES_PER_SECOND = 50e9


def microseconds_per_call(
    contenders: Mapping[str, Sequence[Call]], rounds: int = ROUNDS
) -> dict[str, float]:
    """Each contender's calls form one graph. The graphs take turns, and the median round counts."""
    reserved = torch.cuda.memory_reserved()
    graphs = {name: _capture(calls) for name, calls in contenders.items()}
    # Capture hands cached memory back to the driver, and bandwidth stays low for a while after.
    time.sleep(reserved / SETTLING_BYTES_PER_SECOND)
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(4):  # This empties L2, and keeps the GPU busy during the graph's launch.
                flush.zero_()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1e3)
    return {name: statistics.median(times[name]) / len(calls) for name, calls in contenders.items()}


def host_microseconds(call: Call) -> float:
    """How long a call keeps the CPU, outside a graph and with the GPU's queue empty."""
    samples = []
    for _ in range(2 * ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def bandwidth_ceiling(only_reads: bool) -> float:
    """The bytes per second of the faster of two large reductions, or of two large updates."""
    ways: dict[str, Sequence[Call]]
    if only_reads:
        source = torch.randn(1 << 14, 1 << 16, device="cuda")
        ways = {"all": [source.sum], "rows": [lambda: source.sum(1)]}
    else:
        source, target = torch.randn(2, 1 << 28, device="cuda")
        ways = {"copy": [lambda: target.copy_(source)], "in place": [source.neg_]}
    moved = source.nbytes * (1 if only_reads else 2)
    return moved / min(microseconds_per_call(ways).values()) * 1e6


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    graph.replay()
    return graph
