"""The maintainers' comparison of two versions of an engine, on a small one of our own."""

import runpy
import sys
from pathlib import Path

import pytest

from ebbtide.engines.common.engine import Engine
from ebbtide.engines.common.source import Source

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools/engine_changes.py"))
BASE = """
class Base:
    def inherited(self):
        return 1
"""
CORE = """
from .base import Base
from toy.base import Base as Alias

try:
    LIMIT = 4
except ImportError:
    pass

class Scheduler(Base):
    def __init__(self):
        if True:
            self.table, self.other = None, 0

    def schedule(self):
        '''Does it.'''
        return self.table  # as it is

class Metadata:
    rows: int

class Pool:
    class State:
        conv: list

    class Drafts(State):
        windows: list
"""
NAMES = ["LIMIT", "Alias.inherited", "Scheduler", "Scheduler.table", "Scheduler.schedule"]
NAMES = [f"toy.core:{name}" for name in [*NAMES, "Scheduler.inherited", "Pool.Drafts.conv"]]
BEHAVIOURS = ("toy.core:Metadata", "toy.core:Pool.Drafts")
TOY = Engine("Toy", "toy", ">=1", ("1.0",), lambda version: NAMES, BEHAVIOURS)


@pytest.fixture
def compare(monkeypatch, capsys):
    """Gives the exit status and the rows, for a version 2.0 in which `old` has become `new`."""

    def run(old, new, *options):
        def fetch(package, version, folder):
            (folder / package).mkdir(parents=True)
            for name, text in (("base", BASE), ("core", CORE)):
                code = text.replace(old, new) if version == "2.0" else text
                (folder / package / f"{name}.py").write_text(code)
            return Source(folder)

        monkeypatch.setitem(TOOL["main"].__globals__, "fetch", fetch)
        monkeypatch.setitem(TOOL["ENGINES"], "toy", TOY)
        status = TOOL["main"](["Toy", "2.0", *options])
        return status, [" ".join(x.split()) for x in capsys.readouterr().out.splitlines()[1:]]

    return run


@pytest.mark.parametrize(
    ("old", "new", "rows"),
    [
        ("Does it.", "Does it well.", []),
        ("  # as it is", "", []),
        ("return 1", "return (\n1)", []),
        ("return self.table", "return None", ["changed +1 -1 toy.core:Scheduler.schedule"]),
        ("None, 0", "[], 0", ["changed +1 -1 toy.core:Scheduler.table"]),
        ("LIMIT = 4", "LIMIT = 8", ["changed +1 -1 toy.core:LIMIT"]),
        ("rows: int", "rows: int\n    mask: int", ["new +1 -0 toy.core:Metadata.mask"]),
        ("rows: int", "pass", ["gone +0 -1 toy.core:Metadata.rows"]),
        ("conv: list", "conv: tuple", ["changed +1 -1 toy.core:Pool.Drafts.conv"]),
        ("windows: list", "windows: list; keys: list", ["new +1 -0 toy.core:Pool.Drafts.keys"]),
        (
            "return 1",
            "return 2",
            [f"changed +1 -1 toy.core:{x}.inherited" for x in ("Alias", "Scheduler")],
        ),
    ],
)
def test_it_lists_changes_of_code_alone(old, new, rows, compare):
    assert compare(old, new) == (0, rows)


def test_a_name_that_is_gone_fails(compare):
    status, rows = compare("def schedule", "def plan")
    assert (status, rows[0]) == (1, "gone +0 -2 toy.core:Scheduler.schedule")
    assert rows[-2:] == ["With ebbtide, 2.0 won't start without:", "toy.core:Scheduler.schedule"]


def test_a_name_that_both_versions_lack_fails(compare):
    rows = ["", "With ebbtide, 2.0 won't start without:", "toy.core:Pool.Drafts.conv"]
    assert compare("conv:", "history:", "--since=2.0") == (1, rows)


def test_sglangs_patches_are_marked_without_importing_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sglang", None)
    names = [
        "sglang.srt.runtime_context:publish",
        "sglang.srt.layers.attention.attention_registry:attn_backend_wrapper",
        "sglang.srt.runtime_context:get_exec",
    ]
    found = [TOOL["Change"](name, ["old"], ["new"]) for name in names]
    TOOL["report"](TOOL["ENGINES"]["sglang"], "1.0.2", "1.0.1", found, with_diffs=False)
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.endswith("(patched)") for row in rows] == [True, True, False]


def test_it_can_show_the_lines(compare):
    assert {"-LIMIT = 4", "+LIMIT = 8"} <= set(compare("LIMIT = 4", "LIMIT = 8", "--diff")[1])


def test_a_version_that_cannot_be_had_is_named(monkeypatch, capsys):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(SystemExit, match="2"):
        TOOL["main"](["vllm", "99.0"])
    assert "can't download vllm 99.0" in capsys.readouterr().err
