"""The whole engine's report as tables and remarks."""

import statistics
from collections.abc import Iterator

from ebbtide.bench.engine.records import (
    CAPACITY_TOKENS,
    DRAFTS,
    PROMPTS,
    SECONDS,
    STOCK,
    Contender,
    Figure,
    Scenario,
)
from ebbtide.bench.engine.verdict import TARGETS
from ebbtide.bench.tables import Line, Table, with_ratio
from ebbtide.bench.targets import WORST_FIRST
from ebbtide.harness.reports import Report

LEAST_BUSY_SHARE = 0.85  # of a run's time. With a fast CPU, kernels fill over 0.9 of it.
SCENARIOS = {
    Scenario.PLAIN: "Plain decode",
    Scenario.MTP: "MTP",
    Scenario.PROMPT: "Prompt",
    Scenario.OFFLOADING: "MTP, offloading",
    Scenario.DECODE_SERVER: "MTP, decode server",
}
FIGURES = {
    Figure.SPEED: "Tokens/s",
    Figure.ONE_REQUEST: "Tokens/s, one request",
    Figure.PROMPTS: "Tokens/s, prompts",
    Figure.HOST: "Host µs a step",
    Figure.GPU: "GPU µs a step",
    Figure.ONE_REQUEST_HOST: "Host µs a step, one request",
    Figure.ONE_REQUEST_GPU: "GPU µs a step, one request",
    Figure.CAPACITY: "Requests that fit",
}


def figures(report: Report) -> Table:
    """A line for each figure and scenario, with our gain over each peer."""
    names = [x for x in Contender if any(x in runs for runs in report["runs"].values())]
    lines = []
    for figure in FIGURES:
        for scenario, runs in report["runs"].items():
            key = scenario, figure
            rows = [row for row in report["ratios"] if (row["scenario"], row["figure"]) == key]
            if not rows:
                continue
            ratios = {row["peer"]: row["ratio"] for row in rows}
            values = {x: f"{int(run[figure]):,}" for x, run in runs.items() if figure in run}
            cells = [with_ratio(values.get(name, ""), ratios.get(name)) for name in names]
            cells.append(_spread(runs, figure))
            targets = [row | row["target"] for row in rows if row["target"]]
            statuses = (row["status"] for row in rows if row["target"] or row["ratio"] is None)
            status = min(statuses, key=WORST_FIRST.index, default=None)
            lines.append(Line([SCENARIOS[scenario], FIGURES[figure], *cells], targets, status))
    return Table(["Scenario", "Figure", *names, "Repeats"], lines)


def _spread(runs: Report, figure: Figure) -> str:
    """The count of repeats, and the most by which an engine's slowest exceeds its fastest."""
    key = SECONDS.get(figure)
    if not (seconds := [run[key] for run in runs.values() if key in run and not run["problem"]]):
        return ""
    return f"{len(seconds[0])}, within {max(max(each) / min(each) for each in seconds) - 1:.0%}"


def starts(report: Report) -> Table:
    lines = []
    for scenario, runs in report["runs"].items():
        for name, run in runs.items():
            cells = [
                f"{int(run[x]):,}" if x in run else "" for x in ("cache_blocks", "startup_seconds")
            ]
            lines.append(Line([SCENARIOS[scenario], name, *cells], (), run["problem"] and "failed"))
    return Table(["Scenario", "Engine", "Cache blocks", "Start-up, s"], lines)


def remarks(report: Report) -> Iterator[str]:
    stock = STOCK[report["engine"]]
    yield f"The requests that fit in the cache have {CAPACITY_TOKENS:,} tokens each."
    if stock is Contender.SGLANG:
        yield "SGLang sizes its states for the requests that it may run, so no more than those fit."
    if set(report["runs"]) != {Scenario.PROMPT}:
        yield f"The prompts are {PROMPTS.requests} of {PROMPTS.input_tokens} tokens."
    if Scenario.MTP in report["runs"]:
        synthetic = report["synthetic_acceptance"]
        acceptance = f"a synthetic acceptance of {synthetic}" if synthetic else "real acceptance"
        yield f"MTP has {DRAFTS} drafts, with {acceptance}."
    if Scenario.PROMPT in report["runs"]:
        yield "The prompt scenario has the FP8 cache, and counts input tokens."
    for row in report.get("kept", ()):
        yield (
            f"{FIGURES[row['figure']]} in {row['scenario']}, as a share of MTP's: "
            f"{row[Contender.EBBTIDE]} for ebbtide, and {row[Contender.VLLM]} for vLLM."
        )
    if not report["targets_held"]:
        yield (
            f"Targets apply only on a Hopper GPU, for {' and '.join(TARGETS[stock])} "
            "with the default workload and no engine options."
        )
    for scenario, runs in report["runs"].items():
        for contender, run in runs.items():
            if run["problem"]:
                yield f"{contender} left out of {scenario}: {run['problem']}"
            elif (busy := _busy_share(run)) < LEAST_BUSY_SHARE:
                yield f"In {scenario}, the CPU held {contender} back: its GPU was {busy:.0%} busy."
            yield from (f"In {scenario}, {stock} keeps {note}" for note in run.get("notes", ()))


def _busy_share(run: Report) -> float:
    return float(run["kernel_microseconds"] / 1e6 / statistics.median(run["seconds"]))
