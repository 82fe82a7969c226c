"""`ebbtide bench`: shows a bench's progress and prints its report."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import typer
from rich.console import Group, RenderableType
from rich.markup import escape
from rich.progress import Progress

from ebbtide.bench import gpu as gpus
from ebbtide.bench import runner, suite
from ebbtide.bench.engine import comparison, model_shapes
from ebbtide.bench.engine import tables as engine_tables
from ebbtide.bench.engine.records import Scenario, Workload, with_baselines
from ebbtide.bench.tables import Table
from ebbtide.cli import output
from ebbtide.cli.misspellings import refuse_misspelt_options
from ebbtide.harness.reports import Report


def kernels(name: str, quick: bool, as_json: bool) -> None:
    chosen = suite.load(name)

    def log(row: Report) -> None:
        """Prints each row as it ends, so that a run that is cut short leaves its figures."""
        shape = chosen.tables([row])[0].lines[0].cells[0]
        load = "{work}, {tokens} tokens, batch {batch}".format(**row)
        times = ", ".join(f"{name} {time:.1f}" for name, time in row["microseconds"].items())
        print(f"{shape}: {load}: {times} us", file=sys.stderr)

    def run(progress: Progress) -> Report:
        if chosen.engine:
            gpus.require_engine(chosen.engine)
        shapes = progress.track(
            chosen.quick_shapes if quick else chosen.shapes, description="Timing"
        )
        return runner.run(chosen, shapes, gpus.find_gpu(), log)

    output.run(run, lambda report: Group(*_kernel_parts(chosen, report)), as_json)


def engine(
    context: typer.Context,
    package: str,
    model: str | None,
    shape: str | None,
    named_scenarios: Sequence[str],
    sizes: dict[str, int | None],
    repeats: int,
    turns: int,
    as_json: bool,
) -> None:
    """`sizes` has the fields of a `Workload`, with None for the scenario's default."""
    scenarios = with_baselines({Scenario(name) for name in named_scenarios})
    if model is None and shape is None:
        shape = model_shapes.DEFAULT
    workload = replace(Workload.standard(scenarios[0]), **{x: n for x, n in sizes.items() if n})
    shape = shape and shape.lower()
    plan = comparison.Plan(model, shape, workload, repeats, context.args, package, turns)

    def run(progress: Progress) -> Report:
        refuse_misspelt_options(context)
        task = progress.add_task("", total=1)

        def on_stage(stage: str, share: float) -> None:
            progress.update(task, description=stage, completed=share)

        return comparison.compare(plan, scenarios, on_stage)

    output.run(run, lambda report: Group(*_engine_parts(report)), as_json)


def _kernel_parts(chosen: suite.Suite[Any], report: Report) -> Iterator[RenderableType]:
    rows, ceiling = report["rows"], "read ceiling" if chosen.only_reads else "ceiling"
    title = f"{report['gpu']}, {ceiling} {report['ceiling_terabytes_per_second']:.2f} TB/s"
    yield escape(f"{title}. Times are in µs, and a ratio is our speed-up over that peer.")
    yield from map(_render, chosen.tables(rows))
    if not any(row.get("speed_up") for row in rows):
        yield "No peer could be timed, so there are no ratios."
    left_out = (f"{name} left out: {why}" for row in rows for name, why in row["problems"].items())
    yield from map(escape, dict.fromkeys(left_out))


def _engine_parts(report: Report) -> Iterator[RenderableType]:
    model = report["model"] or f"{report['shape']} with random weights"
    load = "{requests} requests, {input_tokens} tokens in and {output_tokens} out"
    yield escape(f"{model} on {report['gpu']}: {load.format(**report['workload'])}")
    yield from map(_render, (engine_tables.figures(report), engine_tables.starts(report)))
    yield from map(escape, engine_tables.remarks(report))


def _render(table: Table) -> RenderableType:
    heading = "Must / goal" * any(line.targets for line in table.lines)
    shown = output.table(*table.headings, heading, "", title=table.note or None)
    shown.collapse_padding = True
    for column in shown.columns:
        column.overflow = "fold"  # A narrow terminal would otherwise cut figures short.
    for cells, targets, status in table.lines:
        shown.add_row(*cells, _must_and_goal(targets), output.shown(status) if status else "")
    return shown


def _must_and_goal(targets: Sequence[Report]) -> str:
    """A line for each target, which names its peer if there are several."""
    return "\n".join(
        " / ".join(f"{target[name]:g}" for name in ("must", "goal") if target[name])
        + f" ({target['peer']})" * (len(targets) > 1)
        + ", missed" * (target["status"] == "failed")
        for target in targets
    )
