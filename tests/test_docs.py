"""The manual stays in step with the code, and its generated pages with the results."""

import json
import re
import runpy
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import typer

import ebbtide
from ebbtide.engines.common import settings
from ebbtide_entry.command import app

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/reference"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_FOLDERS = ("benchmarks", "csrc", "examples", "integration", "plugin", "tests", "tools")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def links(page):
    """The file and the anchor of each link within the repository."""
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose.lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def code_in(page):
    """All of a page's code blocks and spans, as one string."""
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL))


def commands(command, name="ebbtide"):
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def test_the_performance_page_is_generated_from_the_committed_results():
    script = runpy.run_path(str(ROOT / "benchmarks/write_docs.py"))
    page = script["page"](script["load"]())
    assert (REFERENCE / "performance.md").read_text() == page, "run `make docs`"


def test_the_serving_page_is_generated_from_the_committed_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = runpy.run_path(str(ROOT / "benchmarks/serving.py"))
    page = script["page"](script["read"](script["PUBLISHED"]))
    assert (REFERENCE / "serving.md").read_text() == page, "run `make docs`"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(ROOT / "README.md")}


@every_page
def test_the_source_that_a_page_names_exists(page):
    code = code_in(page)
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(SOURCE_FOLDERS)})/[\w/.-]+", code)
    assert [path for path in paths if not (ROOT / path).exists()] == []

    files = {file.name for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*")}
    assert set(re.findall(r"`(\w+\.(?:py|h|cuh?|cpp))`", code)) <= files


def test_the_pages_that_the_source_names_exist():
    patterns = ("*.py", "*.h", "*.cu", "*.cuh", "*.cpp")
    files = [x for top in SOURCE_FOLDERS for kind in patterns for x in (ROOT / top).rglob(kind)]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_reference_has_every_command_and_option():
    code = code_in(REFERENCE / "cli.md")
    documented = set(re.findall(r"--[\w-]+", code))
    declared = set()
    for name, command in commands(typer.main.get_command(app)):
        assert re.search(rf"`{name}(`| --)", code), name
        declared |= {option for parameter in command.params for option in parameter.opts}
    assert documented == declared


def test_the_reference_has_every_setting_with_its_default():
    page = (REFERENCE / "settings.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", page, re.MULTILINE)
    defaults = {field.name: json.dumps(field.default) for field in fields(settings.Settings)}
    assert dict(rows) == defaults
    assert f"`{settings.SWITCH_VARIABLE}=1`" in page
    assert f"`{settings.SETTINGS_VARIABLE}`" in page


def test_the_reference_has_every_public_name():
    assert set(ebbtide.__all__) <= set(re.findall(r"`(\w+)`", code_in(REFERENCE / "ops.md")))


def test_the_make_targets_that_the_pages_name_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"\bmake (\w[\w-]*)", "\n".join(map(code_in, PAGES)))
    assert {"demo", "test"} <= set(named) <= set(targets)


def test_serving_points_are_judged_against_every_peer(tmp_path):
    def run(*points):
        common = {"concurrency": 1, "median_ttft_ms": 9, "median_tpot_ms": 1}
        chat = [common | {"output_throughput": rate, "p99_tpot_ms": tail} for rate, tail in points]
        return {"cache_tokens": 1000, "start_seconds": 30, "loads": {"chat": chat}}

    runs = {
        "ebbtide": run((100, 2), (100, 2), (100, 2), (100, 3)),
        "vLLM": run((100.5, 2), (100.5, 2), (90, 2), (50, 2)),
        "ReplaySSM": run((80, 1), (80, 2), (102, 2), (40, 9)),
    }
    report = {"shape": "9b", "scenario": "mtp", "gpu": "H100", "loads": {"chat": {}}, "runs": runs}
    (tmp_path / "report").write_text(json.dumps(report))
    command = [sys.executable, ROOT / "benchmarks/serving.py", "plot.svg", "report"]
    page = subprocess.check_output(command, cwd=tmp_path, text=True)
    verdicts = re.findall(r"chat .*?\*\*(.*?)x.*\(\*\*(.*)x.*\| (.*) \|", page)
    assert verdicts == [
        ("1.00", "1.25", "p99, to ReplaySSM"),
        ("1.00", "1.25", ""),
        ("1.11", "0.98", "tokens/s, to ReplaySSM"),
        ("2.00", "2.50", "p99, to vLLM"),
    ]
    assert "Output tokens/s" in (tmp_path / "plot.svg").read_text()
