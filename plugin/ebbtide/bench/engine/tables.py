"""The report, for a terminal."""

from collections.abc import Iterator

from rich.console import Group
from rich.markup import escape
from rich.table import Table

from ebbtide.bench.engine.records import CAPACITY_TOKENS, DRAFTS, PROMPTS, Figure, Scenario
from ebbtide.bench.engine.verdict import TARGET_GPUS, TARGETS
from ebbtide.cli import output
from ebbtide.harness.reports import Report

FIGURES = {
    Figure.SPEED: "tokens/s",
    Figure.ONE_REQUEST: "tokens/s, one request",
    Figure.PROMPTS: "tokens/s, prompts",
    Figure.HOST: "host µs a step",
    Figure.CAPACITY: "requests that fit",
}


def render(report: Report) -> Group:
    model = report["model"] or f"{report['shape']} with random weights"
    load = "{requests} requests, {input_tokens} tokens in and {output_tokens} out"
    title = f"{model} on {report['gpu']}: {load.format(**report['workload'])}"
    return Group(escape(title), _runs(report), _ratios(report), *map(escape, _remarks(report)))


def _runs(report: Report) -> Table:
    table = output.table("scenario", "engine", *FIGURES.values(), "cache blocks", "start-up s")
    for scenario, runs in report["runs"].items():
        for contender, run in runs.items():
            cells = [output.verdict(False)]
            if not run["problem"]:
                columns = *FIGURES, "cache_blocks", "startup_seconds"
                cells = [f"{int(run[name]):,}" if name in run else "" for name in columns]
            table.add_row(scenario, contender, *cells)
    return table


def _ratios(report: Report) -> Table:
    targets = ["must", "goal"] if report["targets_held"] else []
    table = output.table("scenario", "ebbtide's", "against", "ratio", *targets, "")
    for row in report["ratios"]:
        target, measured = row["target"], row["ratio"] is not None
        table.add_row(
            *(row["scenario"], FIGURES[row["figure"]], row["peer"]),
            f"{row['ratio']:.3f}x" if measured else "-",
            *(f"{target[name]}x" if target and target[name] else "" for name in targets),
            output.shown(row["status"]) if target or not measured else "",
        )
    return table


def _remarks(report: Report) -> Iterator[str]:
    yield f"The requests that fit in the cache have {CAPACITY_TOKENS:,} tokens each."
    if set(report["runs"]) != {Scenario.PROMPT}:
        yield f"The prompts are {PROMPTS.requests} of {PROMPTS.input_tokens} tokens."
    if Scenario.MTP in report["runs"]:
        synthetic = report["synthetic_acceptance"]
        acceptance = f"a synthetic acceptance of {synthetic}" if synthetic else "real acceptance"
        yield f"MTP has {DRAFTS} drafts, with {acceptance}."
    if Scenario.PROMPT in report["runs"]:
        yield "The prompt scenario has the FP8 cache, and counts input tokens."
    if not report["targets_held"]:
        yield (
            f"Targets are held only on an {' or '.join(TARGET_GPUS)}, for {' and '.join(TARGETS)} "
            "with the default workload and no engine options."
        )
    for scenario, runs in report["runs"].items():
        for contender, run in runs.items():
            if run["problem"]:
                yield f"{contender} left out of {scenario}: {run['problem']}"
            yield from (f"In {scenario}, vLLM keeps {note}" for note in run.get("notes", ()))
