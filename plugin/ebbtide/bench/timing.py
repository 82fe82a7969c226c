"""Times GPU work in CUDA graphs, with a cold L2 cache."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]
ROUNDS = 11
FLUSH_BYTES = 512 << 20
SETTLING_BYTES_PER_SECOND = 50e9


def microseconds_per_call(contenders: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """Each contender's calls, on separate data, form one graph. Contenders take turns."""
    reserved = torch.cuda.memory_reserved()
    graphs = {name: capture(calls) for name, calls in contenders.items()}
    # Capture hands cached memory back to the driver, and bandwidth stays low for a while after.
    time.sleep(reserved / SETTLING_BYTES_PER_SECOND)
    times = microseconds_per_replay(graphs, ROUNDS)
    return {name: times[name] / len(calls) for name, calls in contenders.items()}


def microseconds_per_replay(
    graphs: Mapping[str, torch.cuda.CUDAGraph], rounds: int
) -> dict[str, float]:
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(4):  # empties L2, and keeps the GPU busy while the graph is launched
                flush.zero_()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1e3)
    return {name: statistics.median(samples) for name, samples in times.items()}


def host_microseconds(call: Call) -> float:
    """How long a call keeps the CPU, outside a graph and with the GPU's queue empty."""
    samples = []
    for _ in range(2 * ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def bandwidth_ceiling() -> float:
    """Bytes read plus bytes written per second, by the faster of a copy and an in-place update."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    ways: dict[str, Sequence[Call]] = {
        "copy": [lambda: target.copy_(source)],
        "in place": [source.neg_],
    }
    return 2 * source.nbytes / min(microseconds_per_call(ways).values()) * 1e6


def read_ceiling() -> float:
    """Bytes read per second, by the faster of two large reductions."""
    source = torch.randn(1 << 14, 1 << 16, device="cuda")
    ways: dict[str, Sequence[Call]] = {"all": [source.sum], "rows": [lambda: source.sum(1)]}
    return source.nbytes / min(microseconds_per_call(ways).values()) * 1e6


def release_memory() -> None:
    """Hands cached memory back to the driver, and waits for bandwidth to recover."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / SETTLING_BYTES_PER_SECOND)


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    graph.replay()
    return graph
