"""The commands' reports, errors and exit codes."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer
from typer.testing import CliRunner

from ebbtide.cli import inputs
from ebbtide.engines.vllm.selection import settings_of
from ebbtide.harness.reports import CommandError
from ebbtide.parity.in_vllm import _engine_arguments
from ebbtide.parity.records import Job
from ebbtide_entry.command import app

ROOT = Path(__file__).parents[2]
QWEN = str(ROOT / "integration/models/qwen3_5")
ON_CPU = ["parity", "--engine=transformers"]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench"], "bench needs an NVIDIA GPU"),
        (["parity", "Qwen/Qwen3.5-9B"], "write --model Qwen/Qwen3.5-9B"),
        (["parity", "--model", QWEN], "none was found; use --engine transformers"),
        (["parity", "--model", QWEN, "--engine=vLLM"], "vLLM needs a GPU"),
        (["bench", "engine", "--scenario=MTP"], "bench needs an NVIDIA GPU"),
        ([*ON_CPU, "--model="], "the model's name is empty"),
        ([*ON_CPU, "--model", "x" * 300], "is not a folder, and can't be fetched"),
        ([*ON_CPU, "--model", "/" + "x" * 300], "there is no folder /xxx"),
        ([*ON_CPU, "--model", QWEN, "--reference", "x" * 300], "can't be fetched"),
        ([*ON_CPU, "--model", QWEN, "--reference", QWEN, "--against=Stock"], "drop one of them"),
        ([*ON_CPU, "--model=./no/such/model"], "there is no folder ./no/such/model"),
        ([*ON_CPU, "--model=no such model"], "is not a folder, and can't be fetched"),
        ([*ON_CPU, "--model", f"{QWEN}/config.json"], "is a file; give the folder"),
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


@pytest.mark.parametrize("selected", [False, True])
@pytest.mark.parametrize("backend", [None, "TRITON_ATTN"])
def test_parity_keeps_the_users_attention_backend(backend, selected):
    options = [f"--attention-backend={backend}"] if backend else []
    config = _engine_arguments(Job(QWEN, [], 1, 16, options, selected)).create_engine_config()
    assert bool(settings_of(config)) == selected
    assert getattr(config.attention_config.backend, "name", None) == backend


def test_an_engine_that_would_refuse_the_model_is_not_advised(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = invoke("parity", "--model", ROOT / "integration/models/nemotron_h")
    assert result.stderr == "ebbtide: vLLM needs a GPU, and none was found\n"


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
