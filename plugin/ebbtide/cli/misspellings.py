"""Checks the options that a command passes on to an engine."""

import difflib

import typer

from ebbtide.harness.reports import CommandError

MIN_SIMILARITY = 0.85  # No real option of vLLM or SGLang is this similar to one of ours.


def refuse_misspelt_options(context: typer.Context) -> None:
    """Reports a typo in one of the command's own options now, since the engine starts slowly."""
    own = [name for parameter in context.command.params for name in parameter.opts]
    for given in (x.partition("=")[0] for x in context.args if x.startswith("--")):
        if meant := difflib.get_close_matches(given, own, 1, MIN_SIMILARITY):
            raise CommandError(f"there is no option {given}; did you mean {meant[0]}?")
