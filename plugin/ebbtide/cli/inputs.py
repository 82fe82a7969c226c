"""What the commands read from their users: text files, and options to pass on."""

import codecs
import difflib
from pathlib import Path
from pydoc_data.topics import topics

import typer

from ebbtide.harness.reports import CommandError

# UTF-32's marks go first, since one of them starts as UTF-16's does.
MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
LEAST_LIKENESS = 0.85  # no option of an engine's is this like one of ours


def read_text(path: Path | None) -> str:
    """By default, Python's help topics."""
    if path is None:
        return "\n".join(topics.values())
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror}") from None
    encoding = next((name for name, marks in MARKS.items() if raw.startswith(marks)), "UTF-8")
    if encoding == "UTF-8" and b"\0" in raw:
        raise CommandError(
            f"{path} has NUL bytes, so it may be binary, or UTF-16 without a byte-order mark"
        )
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not {encoding} text, at byte {error.start}") from None
    if not text.strip():
        raise CommandError(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_misspelt_options(context: typer.Context) -> None:
    """For a command that passes unknown options on, to an engine that starts much later."""
    own = [name for parameter in context.command.params for name in parameter.opts]
    for given in (x.partition("=")[0] for x in context.args if x.startswith("--")):
        if meant := difflib.get_close_matches(given, own, 1, LEAST_LIKENESS):
            raise CommandError(f"there is no option {given}; did you mean {meant[0]}?")
