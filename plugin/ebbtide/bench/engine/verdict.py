"""Turns runs into figures, and judges their ratios against the targets."""

import statistics
from collections.abc import Iterator
from itertools import chain, product

from ebbtide.bench.engine.records import (
    CONNECTORS,
    SECONDS,
    STEP_FIGURES,
    Contender,
    Figure,
    Job,
    Run,
    Scenario,
)
from ebbtide.bench.targets import status_of
from ebbtide.harness.probe import our_launches
from ebbtide.harness.reports import Report

TOP_KERNELS = 10
# With a connector, ebbtide must keep this share of its figure without one, or as much as vLLM does.
LEAST_KEPT = {Figure.SPEED: 0.97, Figure.CAPACITY: 1.0}
# Each target is the gain over a peer that ebbtide must reach, and the goal.
Targets = dict[tuple[Scenario, Figure, Contender], tuple[float, float | None]]


def _never_slower(scenario: Scenario, stock: Contender = Contender.VLLM) -> Targets:
    musts = {Figure.ONE_REQUEST: 0.99, Figure.PROMPTS: 0.99}
    if stock is Contender.VLLM:
        musts[Figure.HOST] = 1.0
    return {(scenario, figure, stock): (must, None) for figure, must in musts.items()}


_IN_VLLM: dict[str, Targets] = {
    "qwen3.5-9b": {
        (Scenario.PLAIN, Figure.SPEED, Contender.VLLM): (1.28, 1.45),
        (Scenario.PLAIN, Figure.SPEED, Contender.REPLAYSSM): (1.1, 1.22),
        (Scenario.MTP, Figure.SPEED, Contender.VLLM): (1.28, 1.4),
        (Scenario.MTP, Figure.SPEED, Contender.REPLAYSSM): (1.13, 1.22),
        (Scenario.MTP, Figure.CAPACITY, Contender.VLLM): (1.6, 2.5),
        (Scenario.PROMPT, Figure.SPEED, Contender.VLLM): (0.99, None),
        **{(x, Figure.SPEED, Contender.VLLM): (1.2, 1.35) for x in CONNECTORS},
        **_never_slower(Scenario.PLAIN),
        **_never_slower(Scenario.MTP),
    },
    "nemotron-3-nano-4b": {
        (Scenario.MTP, Figure.SPEED, Contender.VLLM): (1.55, 2.2),
        (Scenario.MTP, Figure.SPEED, Contender.REPLAYSSM): (1.3, 1.7),
        **_never_slower(Scenario.MTP),
        (Scenario.MTP, Figure.PROMPTS, Contender.VLLM): (1.1, 1.2),
    },
}
_IN_SGLANG: dict[str, Targets] = {
    "qwen3.5-9b": {
        (Scenario.PLAIN, Figure.SPEED, Contender.SGLANG): (1.1, 1.22),
        (Scenario.PLAIN, Figure.SPEED, Contender.REPLAYSSM): (1.0, 1.08),
        (Scenario.MTP, Figure.SPEED, Contender.SGLANG): (1.07, 1.2),
        (Scenario.MTP, Figure.SPEED, Contender.REPLAYSSM): (1.03, 1.15),
        **_never_slower(Scenario.PLAIN, Contender.SGLANG),
        **_never_slower(Scenario.MTP, Contender.SGLANG),
    },
    "nemotron-3-nano-4b": {
        (Scenario.PLAIN, Figure.SPEED, Contender.SGLANG): (1.15, 1.4),
        (Scenario.MTP, Figure.SPEED, Contender.SGLANG): (1.6, 2.2),
        (Scenario.MTP, Figure.SPEED, Contender.REPLAYSSM): (1.1, 1.4),
        (Scenario.MTP, Figure.CAPACITY, Contender.SGLANG): (1.5, None),
        **_never_slower(Scenario.PLAIN, Contender.SGLANG),
        **_never_slower(Scenario.MTP, Contender.SGLANG),
    },
}
TARGETS = {Contender.VLLM: _IN_VLLM, Contender.SGLANG: _IN_SGLANG}  # by engine, and then by shape


def figures(job: Job, run: Run) -> Report:
    """A run with a `problem` has no part in any ratio."""
    launches, microseconds = run.profile
    ours = our_launches(launches)
    problem = None
    if job.contender is Contender.EBBTIDE and not ours:
        problem = "ebbtide's kernels never ran"
    elif job.contender is not Contender.EBBTIDE and ours:
        problem = "ebbtide's kernels ran, though it wasn't selected"
    slowest = sorted(microseconds, key=lambda name: -microseconds[name])[:TOP_KERNELS]
    return {
        "problem": problem,
        **{
            figure: round(job.counted_tokens(figure) / statistics.median(seconds), 2)
            for figure, seconds in run.seconds.items()
        },
        **{figure: round(time, 1) for figure, time in run.step_microseconds.items()},
        Figure.CAPACITY: round(run.requests_that_fit, 2),
        **{SECONDS[x]: [round(each, 5) for each in seconds] for x, seconds in run.seconds.items()},
        "cache_blocks": run.cache_blocks,
        "block_tokens": run.block_tokens,
        "startup_seconds": round(run.startup_seconds, 1),
        "kernel_microseconds": round(sum(microseconds.values()), 1),
        "top_kernels": [
            {"name": name, "launches": launches[name], "microseconds": round(microseconds[name], 1)}
            for name in slowest
        ],
        "ebbtide_launches": ours,
        "notes": run.notes,
    }


def judge(runs: dict[Scenario, dict[Contender, Report]], targets: Targets) -> Report:
    """It passes if ebbtide served in every scenario, and every must that applies was met."""
    ratios = [row for item in runs.items() for row in _ratios(*item, targets)]
    served = not any(each[Contender.EBBTIDE]["problem"] for each in runs.values())
    met = all(row["status"] == "ok" for row in ratios if row["target"])
    kept = list(_kept_with_connectors(runs))
    met &= not targets or all(row["status"] == "ok" for row in kept)
    return {"passed": served and met, "targets_held": bool(targets), "ratios": ratios, "kept": kept}


def _kept_with_connectors(runs: dict[Scenario, dict[Contender, Report]]) -> Iterator[Report]:
    scenarios = [x for x in CONNECTORS if x in runs and Scenario.MTP in runs]
    for scenario, (figure, least) in product(scenarios, LEAST_KEPT.items()):
        ours, stock = (
            _gain(figure, runs[scenario][x], runs[Scenario.MTP][x])
            for x in (Contender.EBBTIDE, Contender.VLLM)
        )
        yield {
            "scenario": scenario,
            "figure": figure,
            Contender.EBBTIDE: ours and round(ours, 3),
            Contender.VLLM: stock and round(stock, 3),
            "status": status_of(ours, min(least, stock or least)),
        }


def _ratios(
    scenario: Scenario, runs: dict[Contender, Report], targets: Targets
) -> Iterator[Report]:
    peers = [contender for contender in runs if contender is not Contender.EBBTIDE]
    reported = {Figure.SPEED, *chain(*runs.values())}  # Speed has a row even if all runs failed.
    for figure in (x for x in Figure if x in reported):
        for peer in peers:
            ratio = _gain(figure, runs[Contender.EBBTIDE], runs[peer])
            target = None if _is_excused(peer, runs) else targets.get((scenario, figure, peer))
            yield {
                "scenario": scenario,
                "figure": figure,
                "peer": peer,
                "ratio": ratio,
                "target": target and {"must": target[0], "goal": target[1]},
                "status": status_of(ratio, target[0] if target else 0),
            }


def _is_excused(peer: Contender, runs: dict[Contender, Report]) -> bool:
    """SGLang's ReplaySSM doesn't start on every shape, and has targets only where it does."""
    return peer is Contender.REPLAYSSM and Contender.SGLANG in runs and bool(runs[peer]["problem"])


def _gain(figure: Figure, ours: Report, theirs: Report) -> float | None:
    if any(run["problem"] or figure not in run for run in (ours, theirs)):
        return None
    ratio: float = ours[figure] / theirs[figure]
    return 1 / ratio if figure in chain(*STEP_FIGURES.values()) else ratio
