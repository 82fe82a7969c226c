"""Checks that an installed engine is one that its adapter was written for."""

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ebbtide.engines.common.source import Source


class Engine(NamedTuple):
    label: str
    package: str
    supported: str  # a range of versions, as in the package's extra
    tested: tuple[str, ...]  # the versions that have been run, oldest first
    names: Callable[[str], Sequence[str]]  # all that the adapter uses in a version, for `Source`
    behaviours: tuple[str, ...] = ()  # code that the adapter never names, but depends on

    def version(self) -> str:
        return str(importlib.import_module(self.package).__version__)

    def supports(self, version: str) -> bool:
        """A nightly build has the number of a patch release, but the code of the next minor one."""
        try:
            return SpecifierSet(self.supported).contains(Version(version), prereleases=False)
        except InvalidVersion:
            return False

    def refusal_reason(self, allow_untested: bool = False) -> str | None:
        """Why the installed version must not start with ebbtide, and the remedies that work."""
        version, newest = self.version(), self.tested[-1]
        force = "--force-reinstall " if version.partition("+")[0] == newest else ""
        remedy = f"Run `pip install {force}{self.package}=={newest}`, or start without ebbtide"
        if missing := _missing_names(self, version):
            others = f" and {len(missing) - 1} more names" if len(missing) > 1 else ""
            return (
                f"{self.label} {version} lacks {missing[0]}{others}, which ebbtide needs. {remedy}"
            )
        if allow_untested or self.supports(version):
            return None
        return (
            f"{self.label} {version} is untested; ebbtide supports {self.package}{self.supported}. "
            f"{remedy}. This version has every name that ebbtide needs, so you can also set "
            "allow_untested_engine, and check the result with `ebbtide parity`"
        )


@cache
def _missing_names(engine: Engine, version: str) -> list[str]:
    source = Source(Path(importlib.import_module(engine.package).__path__[0]).parent)
    return [name for name in engine.names(version) if not source.find(name)]
