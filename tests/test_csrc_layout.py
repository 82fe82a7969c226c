"""Includes in csrc run one way: api, then the families, then state_log, then common."""

import re
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[1] / "csrc"
FAMILIES = ("attention", "delta", "mamba")
# The other folders that each folder may include. Only api may include torch or Python.
ALLOWED = {
    "api": {*FAMILIES, "state_log", "common", "torch", "ATen", "c10", "Python.h"},
    **{family: {"state_log", "common"} for family in FAMILIES},
    "state_log": {"common"},
    "common": set(),
}
RESTRICTED = {"api", *ALLOWED["api"]}


def sources(folder):
    files = [file for file in sorted((CSRC / folder).rglob("*")) if file.is_file()]
    assert files
    return {file.relative_to(CSRC).as_posix(): file.read_text() for file in files}


def test_every_file_is_in_a_folder_with_a_rule():
    assert {path.name for path in CSRC.iterdir()} == ALLOWED.keys()


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_includes_only_the_layers_below_it(folder):
    forbidden = RESTRICTED - ALLOWED[folder] - {folder}
    for name, text in sources(folder).items():
        for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
            assert ".." not in header, f"{name} must include {header} by its path from csrc"
            assert header.split("/")[0] not in forbidden, f"{name} includes {header}"


@pytest.mark.parametrize("folder", ["state_log", "common"])
def test_shared_code_names_no_family(folder):
    family = "|".join(FAMILIES)
    for name, text in sources(folder).items():
        assert not re.findall(rf"\b(?:{family})::|::(?:{family})\b", text), name
