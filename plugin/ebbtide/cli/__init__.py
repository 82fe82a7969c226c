"""The `ebbtide` command."""

from typing import Annotated

import typer

from ebbtide import __version__
from ebbtide.cli.bench import bench
from ebbtide.cli.bench.attention import attention
from ebbtide.cli.bench.deferred import deferred
from ebbtide.cli.bench.engine import engine
from ebbtide.cli.bench.mamba import mamba
from ebbtide.cli.bench.mamba_deferred import mamba_deferred
from ebbtide.cli.bench.prefill import prefill
from ebbtide.cli.bench.sglang import sglang
from ebbtide.cli.doctor import doctor
from ebbtide.cli.parity import parity

_TAKES_ENGINE_OPTIONS = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(
    help="Check and measure ebbtide on this machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ebbtide {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


app.command()(doctor)
app.command(context_settings=_TAKES_ENGINE_OPTIONS)(parity)

_bench = typer.Typer(subcommand_metavar="[COMMAND]")
_bench.callback(invoke_without_command=True)(bench)
_bench.command()(deferred)
_bench.command()(prefill)
_bench.command()(mamba)
_bench.command()(mamba_deferred)
_bench.command()(attention)
_bench.command()(sglang)
_bench.command(context_settings=_TAKES_ENGINE_OPTIONS)(engine)
app.add_typer(_bench, name="bench")
