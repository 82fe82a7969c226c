"""Reports a torch or an extension that can't load, before a command imports them."""

import json
import signal
import subprocess
import sys
from typing import NamedTuple

import typer


class Failure(NamedTuple):
    package: str
    cause: str


def find_failure() -> Failure | None:
    if "ebbtide" in sys.modules or not (cause := _import_problem("ebbtide")):
        return None
    if torch_cause := _import_problem("torch"):
        return Failure("torch", torch_cause)
    return Failure("ebbtide", cause)


def require(as_json: bool) -> None:
    """If ebbtide can't load, exits with status 2, like any command that can't run."""
    if failure := find_failure():
        error = f"{failure.package} can't load: {failure.cause}"
        print(f"ebbtide: {error}", file=sys.stderr)
        if as_json:
            print(json.dumps({"passed": False, "error": error}))
        raise typer.Exit(2)


def require_for_doctor(as_json: bool) -> None:
    """If ebbtide can't load, reports that as a failed check, and exits with status 1."""
    if failure := find_failure():
        row = {"name": failure.package, "status": "failed", "detail": failure.cause}
        report = json.dumps({"passed": False, "checks": [row]}, indent=1)
        print(report if as_json else f"{failure.package}  FAILED  {failure.cause}")
        raise typer.Exit(1)


def _import_problem(package: str) -> str | None:
    """Imports in another process, since a damaged library can kill the one that loads it."""
    program = (
        f"try: import {package}\n"
        "except Exception as error: print(f'{type(error).__name__}: {error}'); raise"
    )
    done = subprocess.run(
        [sys.executable, "-P", "-c", program], capture_output=True, text=True, errors="replace"
    )
    if done.returncode == 0:
        return None
    if done.returncode < 0:
        return f"importing it kills Python ({signal.strsignal(-done.returncode)}); reinstall it"
    return " ".join((done.stdout or done.stderr).split()) or f"exit status {done.returncode}"
