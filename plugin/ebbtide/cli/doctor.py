"""`ebbtide doctor`: shows its progress, and prints the checks or the start-up table."""

import typer
from rich.console import Group, RenderableType
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from ebbtide.cli import output
from ebbtide.cli.misspellings import refuse_misspelt_options
from ebbtide.doctor import install, preview
from ebbtide.harness.reports import CommandError, Report


def doctor(
    context: typer.Context,
    model: str | None,
    gpu: str | None,
    engine: str | None,
    cpu_only: bool,
    as_json: bool,
) -> None:
    def make_report(progress: Progress) -> Report:
        refuse_misspelt_options(context)
        stages = install.STAGES if model is None else preview.STAGES
        task = progress.add_task("GPUs", total=stages + 1)

        def announce(stage: str) -> None:
            progress.update(task, description=stage, advance=1)

        if model is None:
            _refuse_preview_options(context.args, gpu, engine)
            return install.run_checks(cpu_only, announce)
        if cpu_only:
            raise CommandError("--cpu checks the install; with --model, name a card with --gpu")
        return preview.preview(model, context.args, gpu, engine or "vllm", announce)

    output.run(make_report, _render_checks if model is None else _render_preview, as_json)


def _refuse_preview_options(options: list[str], gpu: str | None, engine: str | None) -> None:
    if options and not options[0].startswith("-"):
        raise CommandError(f"{options[0]} is not an option; to name a model, use --model")
    own = [name for name, value in (("--gpu", gpu), ("--engine", engine)) if value is not None]
    if given := own + options:
        raise CommandError(f"doctor takes {given[0]} only with --model")


def _render_checks(report: Report) -> Table:
    table = output.table("check", "", "")
    for check in report["checks"]:
        status = check["status"]
        shown = "[yellow]note[/]" if status == "note" else output.verdict(status == "ok")
        table.add_row(check["name"], shown, escape(check["detail"]))
    return table


def _render_preview(report: Report) -> Group:
    gpu, stages = report["gpu"], report["stages"]
    card = f"{gpu['name']} (compute capability {gpu['capability']})"
    blocks: list[RenderableType] = [Text(f"{report['model']} in {report['engine']}, on {card}")]
    for index, stage in enumerate(stages):
        heading = f"Pipeline stage {index}\n" if len(stages) > 1 else ""
        table = stage["table"] or "No layer here has attention or a recurrent state."
        blocks.append(Text(f"\n{heading}{table}"))
    blocks.append(Text("\n".join(["", *report["notes"]])))
    if report["required"]:
        detail = report["unmet"] or ", ".join(report["required"])
        blocks.append(f"\nrequire  {output.verdict(report['passed'])}  {escape(detail)}")
    return Group(*blocks)
