"""Turns a module of typed declarations into lazy imports of the engine's own objects.

A type checker sees only the declarations, so an undeclared name is an error. At run time each
declared name is the engine's object, imported on first use.
"""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import Tensor

Declaration = TypeVar("Declaration")
# The type of a parameter that is registered by name, which its class's source may not show.
Registered = Tensor
_SPECIAL_METHODS = ("__new__", "__init__", "__post_init__")


def defined_in(module: str) -> Callable[[Declaration], Declaration]:
    """Decorates the declaration of a class or a function."""

    def mark(declaration: Declaration) -> Declaration:
        declaration.__module__ = module
        return declaration

    return mark


def value_in(module: str) -> Any:
    """Declares a constant or an instance, whose type its annotation gives."""
    return SimpleNamespace(__module__=module)


def import_lazily(namespace: dict[str, Any], package: str) -> list[str]:
    """Takes the declarations out of a module's globals. Gives their names, for `Source`."""
    modules, names = {}, []
    for name, declaration in list(namespace.items()):
        module = getattr(declaration, "__module__", "")
        if module.partition(".")[0] == package:
            modules[name] = module
            names += [f"{module}:{name}{member}" for member in ["", *_members(declaration)]]
            del namespace[name]

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"{namespace['__name__']} doesn't declare {name}")
        namespace[name] = getattr(importlib.import_module(modules[name]), name)
        return namespace[name]

    namespace["__getattr__"] = load
    return names


def _members(declaration: object) -> list[str]:
    if not isinstance(declaration, type):
        return []
    hints = inspect.get_annotations(declaration)
    attributes = [name for name, hint in hints.items() if hint != "Registered"]
    special = () if is_dataclass(declaration) else _SPECIAL_METHODS  # a dataclass's are generated
    methods = [name for name in vars(declaration) if not name.startswith("__") or name in special]
    nested = [name + member for name in methods for member in _members(vars(declaration)[name])]
    return [f".{member}" for member in dict.fromkeys(attributes + methods + nested)]
