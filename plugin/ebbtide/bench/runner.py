"""Checks, times and judges the contenders of any suite."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import torch

from ebbtide.bench.gpu import Gpu, versions
from ebbtide.bench.suite import Contender, Mismatch, Outcome, Suite, Timing, Trial
from ebbtide.bench.tables import OURS
from ebbtide.bench.targets import FAILED, judge
from ebbtide.harness.reports import CommandError, Report


def run(
    suite: Suite[Any], shapes: Iterable[Any], gpu: Gpu, on_row: Callable[[Report], object]
) -> Report:
    rows = []
    try:
        ceiling = gpu.bandwidth_ceiling(suite.only_reads)
        for shape in shapes:
            rows.append(measure(suite, shape, gpu, ceiling))
            on_row(rows[-1])
    except torch.OutOfMemoryError:
        raise CommandError(f"bench needs about {suite.gib_needed} GiB of free GPU memory") from None
    return {
        "passed": all(row["passed"] for row in rows),
        "gpu": gpu.name,
        "versions": versions(suite.engine.lower()) if suite.engine else versions(),
        "ceiling_terabytes_per_second": round(ceiling / 1e12, 3),
        "rows": rows,
    }


def measure(suite: Suite[Any], shape: Any, gpu: Gpu, ceiling: float) -> Report:
    """One shape's row. `ceiling` is in bytes per second."""
    trial, contenders = suite.trial(shape, gpu.device), list(suite.contenders(shape))
    errors, problems, failed = _check(trial, contenders)
    baselines = [] if failed else [each for each in contenders if not each.checked]
    timings = _time(trial, [*errors, *baselines], gpu)
    best: dict[str, Timing] = {}
    for timing in timings:
        name = timing.contender.name
        best[name] = min(best.get(name, timing), timing, key=lambda each: each.microseconds)

    row = {
        "work": shape.work,
        **asdict(shape),
        "microseconds": rounded({name: each.microseconds for name, each in best.items()}),
        "settings": rounded({each.contender.label: each.microseconds for each in timings}),
        "errors": {c.name: round(e, 5) for c, e in errors.items() if best[c.name].contender == c},
        "problems": problems,
    }
    if failed:
        return row | FAILED

    outcome = Outcome(shape, gpu, shape.traffic / ceiling * 1e6, best, errors, problems)
    peers = [name for name, each in best.items() if not each.contender.is_ours]
    ratios = {peer: outcome.time(peer) / outcome.time(OURS) for peer in peers}
    return row | {
        "speed_up": ratios,
        "share_of_ceiling": round(outcome.floor / outcome.time(OURS), 3),
        **judge(ratios, suite.targets(outcome), gpu.has_targets),
        **suite.figures(outcome),
    }


def _check(
    trial: Trial, contenders: list[Contender]
) -> tuple[dict[Contender, float], dict[str, str], bool]:
    """The errors of the correct contenders, the others' problems, and whether we failed.

    A variant of our op, such as a forced algorithm, may refuse a shape but may never be wrong.
    """
    errors, problems, failed = {}, {}, False
    for contender in (each for each in contenders if each.checked):
        try:
            errors[contender] = trial.check(contender)
        except torch.OutOfMemoryError:
            raise
        except Mismatch as mismatch:
            problems[contender.label] = str(mismatch)
            failed |= contender.is_ours
        except Exception as failure:  # A peer may fail in any way, and the others still count.
            problems[contender.label] = summary_of(failure)
            failed |= contender.name == OURS
    return errors, problems, failed


def _time(trial: Trial, contenders: list[Contender], gpu: Gpu) -> list[Timing]:
    graphs = {contender: trial.graph(contender) for contender in contenders}
    calls = {contender.label: graph.calls for contender, graph in graphs.items()}
    times = gpu.microseconds_per_call(calls, trial.rounds)
    return [Timing(c, graph, times[c.label] / graph.layers_per_call) for c, graph in graphs.items()]


def summary_of(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}"[:300]


def rounded(figures: dict[str, float]) -> dict[str, float]:
    return {name: round(figure, 3) for name, figure in figures.items()}
