"""Printing that the commands share. Results go to stdout, and everything else to stderr."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import NoReturn

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.markup import escape
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from ebbtide.harness.reports import CommandError, Report, Status


def run(
    make_report: Callable[[Progress], Report],
    render: Callable[[Report], RenderableType],
    as_json: bool,
) -> NoReturn:
    """Prints the report, and exits with 0 if it passed, 1 if not, and 2 if none could be made."""
    try:
        with _stdout_to_stderr(), _progress() as progress:
            report = make_report(progress)
    except CommandError as error:
        print(f"ebbtide: {error}", file=sys.stderr)
        if as_json:
            print(json.dumps({"passed": False, "error": str(error)}))
        raise typer.Exit(2) from None
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        Console(highlight=False, width=None if sys.stdout.isatty() else 120).print(render(report))
    raise typer.Exit(0 if report["passed"] else 1)


def table(*columns: str, title: str | None = None) -> Table:
    return Table(*columns, title=title and escape(title), title_justify="left", box=box.SIMPLE_HEAD)


def verdict(passed: bool) -> str:
    return "[green]ok[/]" if passed else "[red]FAILED[/]"


def shown(status: Status) -> str:
    return "[yellow]unmeasured[/]" if status == "unmeasured" else verdict(status == "ok")


def _progress() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects the descriptor too, since engines and the compilers they start write to it."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
