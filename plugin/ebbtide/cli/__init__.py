"""The `ebbtide` command."""

import typer

from ebbtide.cli.bench import bench
from ebbtide.cli.doctor import doctor
from ebbtide.cli.parity import parity

app = typer.Typer(
    help="Check and measure ebbtide on this machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(doctor)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(parity)
app.command()(bench)
