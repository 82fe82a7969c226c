"""Checks that an installed engine is the one that its adapter was written for."""

import dataclasses
import importlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Engine(NamedTuple):
    label: str
    package: str
    tested_versions: tuple[str, ...]

    def version(self) -> str:
        return str(importlib.import_module(self.package).__version__)

    def why_untested(self) -> str | None:
        if self.version().partition("+")[0] in self.tested_versions:
            return None
        return (
            f"{self.label} {self.version()} is untested; install {self.tested_versions[-1]}, or "
            "set allow_untested_engine and run `ebbtide parity`"
        )

    def why_missing(self, names: Mapping[str, str]) -> str | None:
        """`names` maps "module" or "module:Class" to the names that it must have."""
        for path, wanted in names.items():
            module, _, member = path.partition(":")
            try:
                owner = importlib.import_module(module)
            except ImportError as error:
                return f"can't import {module} from {self.label} {self.version()}: {error}"
            if member and (problem := self.why_lacking(owner, module, [member])):
                return problem
            if problem := self.why_lacking(getattr(owner, member, owner), path, wanted.split()):
                return problem
        return None

    def why_lacking(self, owner: object, label: str, names: Iterable[str]) -> str | None:
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        for name in names:
            if not hasattr(owner, name) and all(field.name != name for field in fields):
                return f"{self.label} {self.version()} has no {label}.{name}"
        return None
