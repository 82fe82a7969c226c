"""The commands' reports, errors and exit codes."""

import json
import shutil
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer
from typer.testing import CliRunner

from ebbtide.cli import app, inputs
from ebbtide.cli.output import CommandError
from ebbtide.cli.parity import verdict
from ebbtide.cli.parity.in_vllm import _engine_arguments
from ebbtide.cli.parity.records import Job, Run, Sample
from ebbtide.engines.vllm.selection import settings_of
from ebbtide.reference import delta

ROOT = Path(__file__).parents[2]
QWEN = str(ROOT / "integration/models/qwen3_5")
ON_CPU = ["parity", "--engine=transformers"]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def failed_checks(result):
    checks = json.loads(result.stdout)["checks"]
    return {check["name"] for check in checks if check["status"] == "failed"}


def test_the_version_is_the_packages():
    result = invoke("--version")
    assert (result.exit_code, result.stdout) == (0, f"ebbtide {metadata.version('ebbtide')}\n")


def test_doctor_passes_on_a_sound_install():
    result = invoke("doctor")
    assert result.exit_code == 0
    assert "GDN verify" in result.stdout
    assert "Mamba-2 verify" in result.stdout


def test_doctor_notices_a_wrong_kernel(monkeypatch):
    recur = delta._recur
    monkeypatch.setattr(delta, "_recur", lambda *a: recur(*a) + (a[2].dtype == torch.float64))
    result = invoke("doctor", "--json")
    assert result.exit_code == 1
    assert {"GDN decode", "recurrence"} <= failed_checks(result)


def test_doctor_notices_a_plugin_that_vllm_would_not_load(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    assert failed_checks(invoke("doctor", "--json")) == {"vLLM plugin"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench"], "bench needs an NVIDIA GPU"),
        (["parity", "Qwen/Qwen3.5-9B"], "write --model Qwen/Qwen3.5-9B"),
        (["parity"], "use --engine transformers"),
        ([*ON_CPU, "--model=./no/such/model"], "there is no folder ./no/such/model"),
        ([*ON_CPU, "--model=no such model"], "is not a folder, and can't be fetched"),
        ([*ON_CPU, "--model", f"{QWEN}/config.json"], "is a file; give the folder"),
        (
            [*ON_CPU, "--model", ROOT / "integration/models/kimi_linear"],
            "tokenizer from one of: (1)",
        ),
        ([*ON_CPU, "--model", ROOT / "csrc"], "can't load the model in"),
        ([*ON_CPU, "--model", ROOT / "integration/models/nemotron_h"], "needs a Qwen3.5 model"),
        ([*ON_CPU, "--model", QWEN, "--text=missing.txt"], "can't read missing.txt: No such file"),
        ([*ON_CPU, "--model", QWEN, "--text", f"{QWEN}/model.safetensors"], "it may be binary"),
        ([*ON_CPU, "--model", QWEN, "--text", ROOT / "MANIFEST.in"], "--longest-prompt is 1200"),
        ([*ON_CPU, "--model", QWEN, "--text", ROOT], "Is a directory"),
        (["parity", "--modle", QWEN], "no option --modle; did you mean --model?"),
        (["parity", "--longest_prompt=99"], "did you mean --longest-prompt?"),
        (["bench", "engine", "--repeat=3"], "did you mean --repeats?"),
        ([*ON_CPU, "--max-num-seqs=4"], "takes no options, got --max-num-seqs=4"),
    ],
)
def test_errors_name_their_cause(arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = invoke(*arguments, "--json")
    assert result.exit_code == 2
    assert message in result.stderr
    assert message in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    "option", ["--attention_backend=EBBTIDE", '-ac={"backend_per_kind": {"mamba": "ebbtide"}}']
)
def test_parity_does_not_compare_ebbtide_with_itself(option, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "parity selects ebbtide itself" in invoke("parity", option).stderr
    assert not verdict.judge(figures(), figures())["passed"]


@pytest.mark.parametrize("selected", [False, True])
@pytest.mark.parametrize("backend", [None, "TRITON_ATTN"])
def test_parity_keeps_the_users_attention_backend(backend, selected):
    options = [f"--attention-backend={backend}"] if backend else []
    config = _engine_arguments(Job(QWEN, [], 1, 16, options, selected)).create_engine_config()
    assert bool(settings_of(config)) == selected
    assert getattr(config.attention_config.backend, "name", None) == backend


@pytest.mark.parametrize(
    ("damaged", "message"),
    [("model.safetensors", "can't load the model in"), ("tokenizer*", "no usable tokenizer")],
)
def test_a_damaged_checkpoint(damaged, message, tmp_path):
    folder = shutil.copytree(QWEN, tmp_path / "model", ignore=shutil.ignore_patterns(damaged))
    if damaged == "model.safetensors":
        (folder / damaged).write_bytes(Path(QWEN, damaged).read_bytes()[:100_000])
    result = invoke(*ON_CPU, "--model", folder)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_files_as_editors_save_them(encoding, newline, tmp_path):
    for mark in ["\ufeff", ""] if encoding == "utf-8" else ["\ufeff"]:
        (tmp_path / "text").write_bytes(f"{mark}né{newline}b".encode(encoding))
        assert inputs.read_text(tmp_path / "text") == "né\nb"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        ("\ufeff \r\n".encode("utf-16-le"), "is empty"),
        ("plain".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("né".encode("utf-16-be"), "UTF-16 without a byte-order mark"),
        ("\ufeffcut".encode("utf-16-le")[:-1], "is not UTF-16 text, at byte 6"),
        ("né ".encode("latin-1"), "is not UTF-8 text, at byte 1"),
    ],
)
def test_text_files_that_cannot_be_used(content, message, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(CommandError, match=message):
        inputs.read_text(tmp_path / "text")


def test_no_option_of_vllm_is_taken_for_a_misspelling():
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    theirs = EngineArgs.add_cli_args(FlexibleArgumentParser())._option_string_actions
    commands = typer.main.get_command(app).commands
    for command in (commands["parity"], commands["bench"].commands["engine"]):
        passed_on = theirs.keys() - {name for x in command.params for name in x.opts}
        assert len(passed_on) > 100
        inputs.refuse_misspelt_options(SimpleNamespace(command=command, args=passed_on))


@pytest.mark.parametrize(("length", "scored"), [(5000, 1089), (250, 198), (100, 99)])
def test_perplexity_windows_cover_the_tokens_asked_for(length, scored):
    windows = Job("", list(range(length)), 1000, 100, [], False).windows()
    assert [token for window in windows for token in window[1:]] == list(range(1, scored + 1))


def figures(errors=(), text_logprob=-2.0, launches=1):
    logprobs = [*errors, *[0.01] * (10_000 - len(errors))]
    run = Run([Sample([], [], logprobs)], [text_logprob], 0, {"ebbtide::kernel": launches})
    return verdict.figures(run, torch.zeros(10_000))


@pytest.mark.parametrize(
    ("ours", "failures"),
    [
        ({}, set()),
        ({"errors": [0.0116] * 10_000}, {"mean_error"}),
        ({"errors": [0.016] * 20}, {"p99.9_error"}),
        ({"errors": [0.041]}, {"max_error"}),
        ({"errors": [torch.nan]}, {"mean_error", "p99.9_error", "max_error"}),
        ({"text_logprob": -2.0011}, {"perplexity"}),
        ({"launches": 0}, {"ebbtide_launches"}),
    ],
)
def test_each_parity_limit(ours, failures):
    report = verdict.judge(figures(launches=0), figures(**ours))
    assert {name for name, check in report["checks"].items() if not check["passed"]} == failures
    assert report["passed"] == (not failures)
    json.dumps(report, allow_nan=False)
