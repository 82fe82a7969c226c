"""Lists what has changed, in a version of an engine, among all that its adapter relies on.

    python tools/engine_changes.py vllm 0.37.0
    python tools/engine_changes.py vllm 0.36.0 --since 0.35.0 --diff
    python tools/engine_changes.py sglang 1.0.2

It reads the published wheels and imports neither. Comments, docstrings and layout don't count.
The exit status is 1 if the adapter names something that is gone, and 2 if the command can't run.
"""

import argparse
import ast
import copy
import difflib
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from packaging.version import Version

from ebbtide.engines.common.engine import Engine
from ebbtide.engines.common.source import Source
from ebbtide.engines.sglang import patches as sglang_patches
from ebbtide.engines.sglang.versions import SGLANG
from ebbtide.engines.vllm import patches as vllm_patches
from ebbtide.engines.vllm.versions import VLLM, release_of

ENGINES = {engine.package: engine for engine in (VLLM, SGLANG)}


class Change(NamedTuple):
    name: str
    before: list[str]  # lines of code; none where it doesn't exist
    after: list[str]

    @property
    def kind(self) -> str:
        return "gone" if not self.after else "changed" if self.before else "new"

    def diff(self) -> list[str]:
        return list(difflib.unified_diff(self.before, self.after, lineterm=""))[2:]


def changes(engine: Engine, since: str, old: Source, new: Source) -> Iterator[Change]:
    """A class counts for its list of bases, and among `behaviours` for its members too."""
    names = [*engine.names(since)]
    for name in engine.behaviours:
        names += [name, *old.members(name), *new.members(name)]
    for name in sorted(set(names)):
        change = Change(name, _code(old.find(name)), _code(new.find(name)))
        if change.before != change.after:
            yield change


def _code(statements: list[ast.stmt]) -> list[str]:
    lines = []
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            statement = copy.copy(statement)
            statement.body = [ast.Pass()]
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        lines += ast.unparse(statement).splitlines()
    return lines


def fetch(package: str, version: str, folder: Path) -> Source:
    """Unpacks the Python of a published wheel."""
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--only-binary=:all:",
    ]
    done = subprocess.run(
        [*download, f"--dest={folder}", f"{package}=={version}"], capture_output=True
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise LookupError(f"can't download {package} {version}: {cause}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])
    return Source(folder)


def patch_targets(engine: Engine, version: str) -> set[str]:
    if engine is VLLM:
        return {patch.target for patch in vllm_patches.table(release_of(version))}
    if engine is SGLANG:
        # The table imports its hooks, which import SGLang. Only its targets are needed here.
        with mock.patch("builtins.__import__"):
            table = sglang_patches.table()
        return {sglang_patches.PUBLISH, *(patch.target for patch in table)}
    return set()


def report(engine: Engine, version: str, since: str, found: list[Change], with_diffs: bool) -> None:
    patched = patch_targets(engine, since)
    print(f"{engine.label} {since} to {version}: {len(found)} changes in what ebbtide relies on")
    for change in found:
        added, removed = (sum(line[0] == sign for line in change.diff()) for sign in "+-")
        note = "  (patched)" if change.name in patched else ""
        print(f"{change.kind:8} {f'+{added} -{removed}':10} {change.name}{note}")
        if with_diffs:
            print(*(f"    {line}" for line in change.diff()), "", sep="\n")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("engine", type=str.lower, choices=ENGINES)
    parser.add_argument("version", type=Version)
    parser.add_argument("--since", type=Version, help="by default, the last tested one before it")
    parser.add_argument("--diff", action="store_true", help="show the lines that changed")
    given = parser.parse_args(arguments)
    engine, version = ENGINES[given.engine], str(given.version)
    earlier = [tested for tested in engine.tested if Version(tested) < given.version]
    since = str(given.since or (earlier[-1] if earlier else engine.tested[0]))
    with tempfile.TemporaryDirectory() as folder:
        try:
            new = fetch(engine.package, version, Path(folder, "new"))
            old = fetch(engine.package, since, Path(folder, "old"))
        except LookupError as error:
            parser.exit(2, f"{error}\n")
        found = list(changes(engine, since, old, new))
        missing = sorted({name for name in engine.names(version) if not new.find(name)})
    report(engine, version, since, found, given.diff)
    if missing:
        print(f"\nWith ebbtide, {version} won't start without:", *missing, sep="\n  ")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
