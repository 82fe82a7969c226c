"""The outcomes of a command: a report that can be written as JSON, or an error for the user."""

from importlib import metadata
from typing import Any, Literal

Report = dict[str, Any]
Status = Literal["ok", "failed", "unmeasured"]


class CommandError(Exception):
    """Stops a command with a message in place of a traceback."""


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
