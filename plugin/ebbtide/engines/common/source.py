"""Finds definitions in an engine's source without importing it.

Importing an engine's layers is slow and may initialise CUDA, and shows no instance attribute. A
name is "module:function", "module:Class" or "module:Class.member". A member that is a class has
members too.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

Definitions = dict[str, list[ast.stmt]]
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Source:
    def __init__(self, root: Path) -> None:
        """`root` is the folder that holds the engine's package."""
        self._root = root
        self._modules: dict[str, Definitions] = {}
        self._classes: dict[ast.ClassDef, Definitions] = {}

    def find(self, name: str) -> list[ast.stmt]:
        """The statements that define `name`, through imports and bases. Empty if it is gone."""
        module, _, path = name.partition(":")
        outer, _, member = path.partition(".")
        if member and self._file(f"{module}.{outer}"):
            module, outer, member = f"{module}.{outer}", member, ""
        if member:
            owners = self._lineage(module, outer)
            *nested, member = member.split(".")
            for inner in nested:
                owners = self._nested_lineage(list(owners), inner)
            return self._member(owners, member)
        return self._resolve(module, outer)[1] or self._submodule(f"{module}.{outer}")

    def members(self, name: str) -> list[str]:
        """The names of what a class itself defines. Empty for anything but a class."""
        classes = (node for node in self.find(name) if isinstance(node, ast.ClassDef))
        return [f"{name}.{member}" for node in classes for member in self._members(node)]

    def _file(self, module: str) -> Path | None:
        path = self._root.joinpath(*module.split("."))
        files = path / "__init__.py", path.with_suffix(".py")
        return next((file for file in files if file.is_file()), None)

    def _submodule(self, module: str) -> list[ast.stmt]:
        return [ast.Import([ast.alias(module)])] if self._file(module) else []

    def _resolve(self, module: str, name: str) -> tuple[str, list[ast.stmt]]:
        """The module that defines a global, and its statements there."""
        file = self._file(module)
        if file is None:
            return module, []
        if module not in self._modules:
            self._modules[module] = _definitions(ast.parse(file.read_bytes()).body)
        statements = self._modules[module].get(name, [])
        if len(statements) != 1 or not isinstance(imported := statements[0], ast.ImportFrom):
            return module, statements
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        origin = resolve_name("." * imported.level + (imported.module or ""), package)
        alias = next(x for x in imported.names if (x.asname or x.name) == name)
        return (module, statements) if origin == module else self._resolve(origin, alias.name)

    def _lineage(self, module: str, name: str) -> Iterator[ast.ClassDef]:
        """A class, and then those of its bases that are the engine's."""
        module, statements = self._resolve(module, name)
        for node in statements:
            if isinstance(node, ast.ClassDef):
                yield node
                for base in node.bases:
                    plain = base.value if isinstance(base, ast.Subscript) else base
                    if isinstance(plain, ast.Name) and plain.id != node.name:
                        yield from self._lineage(module, plain.id)

    def _nested_lineage(self, owners: list[ast.ClassDef], name: str) -> Iterator[ast.ClassDef]:
        """A class inside one of `owners`, and then those of its bases that are beside it."""
        for node in self._member(owners, name):
            if isinstance(node, ast.ClassDef):
                yield node
                for base in node.bases:
                    if isinstance(base, ast.Name) and base.id != node.name:
                        yield from self._nested_lineage(owners, base.id)

    def _member(self, owners: Iterable[ast.ClassDef], name: str) -> list[ast.stmt]:
        return next(filter(None, (self._members(owner).get(name) for owner in owners)), [])

    def _members(self, owner: ast.ClassDef) -> Definitions:
        if owner not in self._classes:
            members = self._classes[owner] = _definitions(owner.body)
            for statement in _statements(owner.body, into_functions=True):
                for target in _targets(statement):
                    match target:
                        case ast.Attribute(value=ast.Name(id="self"), attr=name):
                            members[name].append(statement)
        return self._classes[owner]


def _definitions(body: list[ast.stmt]) -> Definitions:
    found: Definitions = defaultdict(list)
    for statement in _statements(body, into_functions=False):
        names = [target.id for target in _targets(statement) if isinstance(target, ast.Name)]
        if isinstance(statement, _SCOPES):
            names = [statement.name]
        elif isinstance(statement, ast.ImportFrom):
            names = [alias.asname or alias.name for alias in statement.names]
        for name in names:
            found[name].append(statement)
    return found


def _statements(nodes: Iterable[ast.AST], into_functions: bool) -> Iterator[ast.stmt]:
    """Includes those inside `if`, `try` and the like, but none inside another class."""
    closed = ast.ClassDef if into_functions else _SCOPES
    for node in nodes:
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, ast.expr) and not isinstance(node, closed):
            yield from _statements(ast.iter_child_nodes(node), into_functions)


def _targets(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign):
        return [statement.target]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [x for each in targets for x in (each.elts if isinstance(each, ast.Tuple) else [each])]
