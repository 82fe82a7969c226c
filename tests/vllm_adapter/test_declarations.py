"""The adapter can't use a name of vLLM's that api.py doesn't declare.

mypy holds attributes to the declarations, and ruff forbids `import vllm`, `Any` and `cast`. These
tests close the other ways round.
"""

import ast
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import vllm

from ebbtide.engines import vllm as adapter
from ebbtide.engines.common.source import Source
from ebbtide.engines.vllm import api, patches, versions

ROOT = Path(__file__).parents[2]
NAMES = versions.VLLM.names(vllm.__version__)
MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(adapter.__path__, f"{adapter.__name__}.")
]


def nodes_of(module):
    return ast.walk(ast.parse(Path(module.__file__).read_text()))


def test_every_declaration_is_vllms_own_object():
    for module, _, name in (x.partition(":") for x in api.NAMES if "." not in x.partition(":")[2]):
        assert getattr(api, name) is getattr(importlib.import_module(module), name)
    with pytest.raises(AttributeError, match="doesn't declare LLM"):
        api.LLM  # noqa: B018


def test_every_patch_is_of_a_declared_name():
    assert {patch.target for patch in patches.table(versions.installed())} <= set(NAMES)


def test_every_override_is_of_a_declared_name():
    def declared(base):
        prefix = f"{base.__module__}:{base.__name__}."
        return {name.removeprefix(prefix) for name in NAMES if name.startswith(prefix)}

    def members(kind, package):
        bases = (base for base in kind.__mro__ if base.__module__.startswith(package))
        names = {name for base in bases for name in vars(base) if not name.startswith("__")}
        return names - {"_abc_impl", "name"}  # which Python and vLLM's registry add

    classes = {x for module in MODULES for x in vars(module).values() if isinstance(x, type)}
    overrides = {x: members(x, "ebbtide.") & members(x, "vllm.") for x in classes}
    assert sum(map(bool, overrides.values())) >= 9
    for ours, names in overrides.items():
        assert names <= set().union(*map(declared, ours.__mro__)), ours


@pytest.mark.parametrize("module", MODULES, ids=lambda x: x.__name__.partition("vllm.")[2])
def test_only_our_own_attributes_are_looked_up_by_string(module):
    """The patches and the releases' differences do that too, with names that are checked."""
    assert "type: ignore" not in Path(module.__file__).read_text()
    for node in () if module in (patches, versions) else nodes_of(module):
        match node:
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr" | "vars"), args=args):
                name = eval(ast.unparse(args[1]), vars(module))
                assert name.startswith("ebbtide_"), ast.unparse(node)


@pytest.mark.slow
def test_mypy_rejects_an_undeclared_name(tmp_path):
    code = "from ebbtide.engines.vllm import api\n"
    code += "def peek(x: api.Scheduler) -> object: return x.requests, x.policy, api.LLM\n"
    (tmp_path / "peek.py").write_text(code)
    command = [sys.executable, "-m", "mypy", tmp_path / "peek.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if "error:" in line]
    assert [line.split('"')[-2] for line in errors] == ["policy", "LLM"]


def test_the_code_that_we_depend_on_exists():
    source = Source(Path(vllm.__path__[0]).parent)
    assert [name for name in api.BEHAVIOURS if not source.find(name)] == []
