"""The entry points: what they import, and what they do when ebbtide can't load."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from ebbtide import _C
from ebbtide.bench.engine import model_shapes, records
from ebbtide.parity import reference
from ebbtide.parity.comparison import RUNNERS
from ebbtide.parity.records import SHORTEST_PROMPT
from ebbtide_entry import bench, command

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SCRIPT = f"import pkgutil; pkgutil.resolve_name({PROJECT['scripts']['ebbtide']!r})()"
COMMANDS = typer.main.get_command(command.app).commands
PAGES = [[], *([name] for name in COMMANDS), *(["bench", x] for x in COMMANDS["bench"].commands)]
LOAD_PLUGINS = {
    "vllm": "from vllm.plugins import load_general_plugins as load; load()",
    "sglang": "from sglang.srt.plugins import load_plugins as load; load()",
}


def python(program, *arguments, site=None, **variables):
    path = os.pathsep.join(filter(None, [site and str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    line = [sys.executable, "-c", program, *arguments]
    return subprocess.run(line, env=environment, capture_output=True, text=True)


def invoke_each(lines, site):
    """The exit status and stdout of each command line, all from one new process."""
    program = """
import json, sys
from typer.testing import CliRunner
from ebbtide_entry.command import app
results = [CliRunner().invoke(app, x, catch_exceptions=False) for x in json.loads(sys.argv[1])]
print(json.dumps([(result.exit_code, result.stdout) for result in results]))
"""
    done = python(program, json.dumps(lines), site=site)
    assert done.returncode == 0, done.stderr
    return zip(lines, json.loads(done.stdout), strict=True)


def install(site, extension):
    """A copy of the package, whose extension has these bytes."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(_C.__file__).parent, site / "ebbtide", ignore=ignored)
    if extension is not None:
        (site / "ebbtide" / Path(_C.__file__).name).write_bytes(extension)
    (info := site / f"ebbtide-{PROJECT['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: ebbtide\nVersion: {PROJECT['version']}\n")
    groups = PROJECT["entry-points"].items()
    (info / "entry_points.txt").write_text(
        "".join(f"[{group}]\nebbtide = {points['ebbtide']}\n" for group, points in groups)
    )
    return site


@pytest.fixture
def without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    return tmp_path


@pytest.fixture
def with_empty_torch(tmp_path):
    """A damaged extension fails before it needs torch's libraries, which are slow to load."""
    (tmp_path / "torch.py").write_text("__version__ = '2.99'")
    return tmp_path


def test_help_needs_no_torch_and_shows_switches_bare(without_torch):
    for line, (status, text) in invoke_each([[*x, "--help"] for x in PAGES], without_torch):
        assert status == 0, line
        assert "--help  " in text, line
        assert "bool" not in text.lower(), line


def test_the_version_needs_no_torch(without_torch):
    done = python(SCRIPT, "--version", site=without_torch)
    assert (done.returncode, done.stdout) == (0, f"ebbtide {metadata.version('ebbtide')}\n")


def test_the_declared_choices_and_defaults_are_the_real_ones():
    assert set(command.Engine) == RUNNERS.keys()
    assert set(command.Against) == {reference.AUTO, reference.FP32, reference.STOCK}
    assert command.SHORTEST_PROMPT == SHORTEST_PROMPT
    assert list(bench.Scenario) == list(records.Scenario)
    options = {option.name: option for option in COMMANDS["bench"].commands["engine"].params}
    assert model_shapes.NAMES in options["shape"].help
    assert options["shape"].show_default == model_shapes.DEFAULT
    usual, prompt = (vars(records.Workload.standard(x)) for x in (None, records.Scenario.PROMPT))
    for name in usual:
        assert options[name].show_default == f"{usual[name]}, or {prompt[name]} for prompt"


@pytest.mark.slow
def test_the_module_runs_the_command():
    done = subprocess.run([sys.executable, "-m", "ebbtide", "--version"], capture_output=True)
    assert done.stdout.decode() == CliRunner().invoke(command.app, ["--version"]).stdout


@pytest.mark.slow
def test_a_bare_import_registers_the_ops():
    done = python("import ebbtide, torch; torch.ops.ebbtide.fused_delta_step.default")
    assert done.returncode == 0, done.stderr


def test_a_bare_import_names_an_extension_that_cannot_load(with_empty_torch):
    done = python("import ebbtide", site=install(with_empty_torch, b"not a library"))
    assert "ImportError: ebbtide's compiled extension can't load beside torch 2.99" in done.stderr


@pytest.mark.parametrize(
    ("extension", "cause"),
    [
        (None, "No module named 'ebbtide._C'"),
        (b"x" * 4096, "invalid ELF header"),
        (Path(_C.__file__).read_bytes()[:8192], "reinstall"),
    ],
    ids=["missing", "foreign", "truncated"],
)
def test_doctor_reports_an_extension_that_cannot_load(extension, cause, with_empty_torch):
    done = python(SCRIPT, "doctor", "--json", site=install(with_empty_torch, extension))
    (check,) = json.loads(done.stdout)["checks"]
    assert (done.returncode, check["name"], check["status"]) == (1, "ebbtide", "failed")
    assert cause in check["detail"]


def test_doctor_reports_a_torch_that_cannot_load(without_torch):
    done = python(SCRIPT, "doctor", site=without_torch)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout == "torch  FAILED  OSError: libcudnn.so.9: cannot open\n"


def test_other_commands_say_why_they_cannot_run(without_torch):
    lines = [[*page, "--json"] for page in PAGES if page not in ([], ["doctor"])]
    for line, (status, text) in invoke_each(lines, without_torch):
        assert status == 2, line
        assert json.loads(text)["error"].startswith("torch can't load: OSError: libcudnn"), line


@pytest.mark.slow
@pytest.mark.parametrize("switch", ["1", "0"])
@pytest.mark.parametrize("engine", LOAD_PLUGINS)
def test_an_engine_stops_if_it_was_to_use_an_extension_that_cannot_load(engine, switch, tmp_path):
    if not importlib.util.find_spec(engine):
        pytest.skip(f"needs {engine}")
    done = python(LOAD_PLUGINS[engine], site=install(tmp_path, None), EBBTIDE=switch)
    assert bool(done.returncode) == (switch == "1")
    assert "ebbtide can't load: ImportError: ebbtide's compiled" in done.stdout + done.stderr
