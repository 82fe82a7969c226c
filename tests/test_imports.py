"""Imports run one way, those inside functions too."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "plugin"
# A module may import only from its own tier, or from a later one.
TIERS = [
    ["ebbtide_entry", "ebbtide.__main__"],
    ["ebbtide.cli"],
    ["ebbtide.bench", "ebbtide.parity", "ebbtide.doctor"],
    ["ebbtide.harness"],
    ["ebbtide.engines.vllm", "ebbtide.engines.sglang"],
    ["ebbtide.engines", "ebbtide.checks"],
    ["ebbtide"],
]


def name_of(file):
    return ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(file): file for file in (*SOURCE.rglob("*.py"), *SOURCE.rglob("*.pyi"))}


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for path in (f"{node.module}.{alias.name}" for alias in node.names):
                yield path if path in FILES else node.module


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


def tier_of(module):
    return next(n for n, tier in enumerate(TIERS) if any(is_within(module, x) for x in tier))


def test_imports_have_no_circle():
    graph = {module: (FILES.keys() & imports_of(module)) - {module} for module in FILES}
    assert "ebbtide.engines.sglang.startup" in graph["ebbtide.engines.sglang.patches"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_module_imports_from_an_earlier_tier():
    pairs = ((module, other) for module in FILES for other in FILES.keys() & imports_of(module))
    assert [(module, other) for module, other in pairs if tier_of(other) < tier_of(module)] == []


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_is_reached_only_through_its_own_adapters_api(engine):
    adapter = f"ebbtide.engines.{engine}"
    for module in (name for name in FILES if is_within(name, "ebbtide.engines")):
        barred = [engine] if is_within(module, adapter) else [engine, adapter]
        assert not [x for x in imports_of(module) if any(is_within(x, y) for y in barred)], module
