"""`ebbtide doctor`: shows the checks' progress and prints their results."""

from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from ebbtide.cli import output
from ebbtide.doctor import STAGES, run_checks
from ebbtide.harness.reports import Report


def doctor(cpu_only: bool, as_json: bool) -> None:
    def check(progress: Progress) -> Report:
        task = progress.add_task("GPUs", total=STAGES + 1)
        return run_checks(cpu_only, lambda name: progress.update(task, description=name, advance=1))

    output.run(check, _render, as_json)


def _render(report: Report) -> Table:
    table = output.table("check", "", "")
    for check in report["checks"]:
        status = check["status"]
        shown = "[yellow]note[/]" if status == "note" else output.verdict(status == "ok")
        table.add_row(check["name"], shown, escape(check["detail"]))
    return table
