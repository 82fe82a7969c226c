"""Turns runs into figures, and holds their ratios to the targets for an H100."""

import statistics
from collections.abc import Iterator

from ebbtide.cli.bench.engine.records import Contender, Job, Run, Scenario
from ebbtide.cli.output import Report, status_of
from ebbtide.cli.probe import our_launches

TOP_KERNELS = 10
SPEED, CAPACITY = "tokens_per_second", "requests_that_fit"
# ebbtide's figure as a multiple of the peer's: what must be reached, and the goal.
Targets = dict[tuple[Scenario, str, Contender], tuple[float, float]]
TARGETS: dict[str, Targets] = {
    "qwen3.5-9b": {
        (Scenario.PLAIN, SPEED, Contender.VLLM): (1.14, 1.2),
        (Scenario.PLAIN, SPEED, Contender.REPLAYSSM): (1.0, 1.06),
        (Scenario.MTP, SPEED, Contender.VLLM): (1.2, 1.35),
        (Scenario.MTP, CAPACITY, Contender.VLLM): (1.6, 2.5),
        (Scenario.PROMPT, SPEED, Contender.VLLM): (1.06, 1.12),
    },
    "nemotron-3-nano-4b": {
        (Scenario.MTP, SPEED, Contender.VLLM): (1.4, 1.7),
        (Scenario.MTP, SPEED, Contender.REPLAYSSM): (1.12, 1.35),
    },
}


def figures(job: Job, run: Run) -> Report:
    """A run with a `problem` has no part in any ratio."""
    launches, microseconds = run.profile
    tokens, ours = job.workload.counted_tokens(job.scenario), our_launches(launches)
    problem = None
    if job.contender is Contender.EBBTIDE and not ours:
        problem = "ebbtide's kernels never ran"
    elif job.contender is not Contender.EBBTIDE and ours:
        problem = "ebbtide's kernels ran, though it wasn't selected"
    slowest = sorted(microseconds, key=lambda name: -microseconds[name])[:TOP_KERNELS]
    return {
        "problem": problem,
        SPEED: round(tokens / statistics.median(run.seconds), 2),
        "seconds": [round(seconds, 5) for seconds in run.seconds],
        CAPACITY: round(run.requests_that_fit, 2),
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
    """It passes if ebbtide served in every scenario, and every must that is held was met."""
    ratios = [row for item in runs.items() for row in _ratios(*item, targets)]
    served = not any(each[Contender.EBBTIDE]["problem"] for each in runs.values())
    met = all(row["status"] == "ok" for row in ratios if row["target"])
    return {"passed": served and met, "targets_held": bool(targets), "ratios": ratios}


def _ratios(
    scenario: Scenario, runs: dict[Contender, Report], targets: Targets
) -> Iterator[Report]:
    peers = [contender for contender in runs if contender is not Contender.EBBTIDE]
    for figure in (SPEED, CAPACITY):
        for peer in peers:
            ours, theirs = runs[Contender.EBBTIDE], runs[peer]
            ratio = None if ours["problem"] or theirs["problem"] else ours[figure] / theirs[figure]
            target = targets.get((scenario, figure, peer))
            yield {
                "scenario": scenario,
                "figure": figure,
                "peer": peer,
                "ratio": ratio and round(ratio, 3),
                "target": target and {"must": target[0], "goal": target[1]},
                "status": status_of(ratio, target[0] if target else 0),
            }
