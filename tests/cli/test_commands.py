"""The commands' reports, errors and exit codes."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer
from typer.testing import CliRunner

from ebbtide.cli.misspellings import refuse_misspelt_options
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
        (["bench", "engine", "--scenario=mtp", "--scenario=prompt"], "so run it alone"),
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
        ([*ON_CPU, "--model", QWEN, "--text", f"{QWEN}/model.safetensors"], "It may be binary"),
        ([*ON_CPU, "--model", QWEN, "--text", ROOT / "MANIFEST.in"], "--longest-prompt is 1200"),
        ([*ON_CPU, "--model", QWEN, "--text", ROOT], "Is a directory"),
        (["parity", "--modle", QWEN], "no option --modle; did you mean --model?"),
        (["parity", "--longest_prompt=99"], "did you mean --longest-prompt?"),
        (["bench", "engine", "--repeat=3"], "did you mean --repeats?"),
        ([*ON_CPU, "--max-num-seqs=4"], "takes no options, got --max-num-seqs=4"),
        (["doctor", "--model", QWEN], "no GPU was found; name the card"),
        (
            ["doctor", "--model", QWEN, "--gpu=H1000"],
            "'H1000' is unknown; give a compute capability",
        ),
        (["doctor", "--model", QWEN, "--gpu=7.5"], "compute capability 8.0 or newer"),
        (["doctor", "--model", QWEN, "--cpu"], "name a card with --gpu"),
        (["doctor", "--model=./no/such/model"], "there is no folder ./no/such/model"),
        (["doctor", "--model="], "the model's name is empty"),
        (["doctor", "--modell", QWEN], "did you mean --model?"),
        (["doctor", QWEN], "to name a model, use --model"),
        (["doctor", "--gpu=H100"], "takes --gpu only with --model"),
        (["doctor", "-tp", "2"], "takes -tp only with --model"),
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


def test_an_engine_that_would_refuse_the_model_is_not_advised(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = invoke("parity", "--model", ROOT / "integration/models/nemotron_h")
    assert result.stderr == "ebbtide: vLLM needs a GPU, and none was found\n"


@pytest.mark.slow
def test_no_option_of_vllm_is_taken_for_a_misspelling():
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    theirs = EngineArgs.add_cli_args(FlexibleArgumentParser())._option_string_actions
    commands = typer.main.get_command(app).commands
    for command in (commands["doctor"], commands["parity"], commands["bench"].commands["engine"]):
        passed_on = theirs.keys() - {name for x in command.params for name in x.opts}
        assert len(passed_on) > 100
        refuse_misspelt_options(SimpleNamespace(command=command, args=passed_on))
