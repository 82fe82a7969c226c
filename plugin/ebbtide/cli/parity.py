"""`ebbtide parity`: shows the comparison's progress and prints its report."""

import sys

import typer
from rich.console import Group, RenderableType
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from ebbtide.cli import output
from ebbtide.cli.misspellings import refuse_misspelt_options
from ebbtide.harness.reports import Report
from ebbtide.parity import comparison, reference


def parity(context: typer.Context, options: comparison.Options, as_json: bool) -> None:
    def compare(progress: Progress) -> Report:
        refuse_misspelt_options(context)
        task = progress.add_task("reading the checkpoint", total=comparison.STAGES + 1)

        def announce(stage: str) -> None:
            progress.update(task, description=stage, advance=1)
            if progress.disable:  # A log has no progress bar, and a run can take many minutes.
                print(stage, file=sys.stderr)

        return comparison.compare(options, context.args, announce)

    output.run(compare, _render, as_json)


def _render(report: Report) -> Group:
    against = f"{report['reference']} in fp32" if report["reference"] else "stock's prefill"
    title = f"{report['model']} in {report['engine']}, against {against}"
    tables: list[RenderableType] = [_checks_table(report)]
    if report["parts"]:
        tables.append(_parts_table(report))
    ours = report["ebbtide"]
    notes = [
        f"Errors are in the log-probabilities of {ours['sampled_tokens']:,} sampled tokens, and "
        f"perplexity is over {ours['scored_tokens']:,} tokens of text.",
        *report["notes"],
        *(check["cause"] for check in report["checks"].values() if check.get("cause")),
    ]
    return Group(escape(title), *tables, *map(escape, notes))


def _checks_table(report: Report) -> Table:
    stock, ours = report["stock"], report["ebbtide"]
    table = output.table("", "stock", "ebbtide", "ratio", "limit", "")
    for name, check in report["checks"].items():
        values = stock.get(name), ours.get(name), check.get("ratio"), check.get("limit")
        cells = ("" if value is None else f"{value:.5g}" for value in values)
        if name != "better_than_chance" or report["against"] == reference.STOCK:
            table.add_row(name.replace("_", " "), *cells, output.verdict(check["passed"]))
    return table


def _parts_table(report: Report) -> Table:
    table = output.table("part", "", "in the profile")
    for name, part in report["parts"].items():
        table.add_row(name, output.shown(part["status"]), escape(part["detail"]))
    return table
