"""`ebbtide doctor --model`. integration/test_doctor_agrees.py compares it with real start-ups."""

import json
import os
import shlex
from pathlib import Path

import doctor_previews
import pytest
from typer.testing import CliRunner

from ebbtide.doctor import cards, driver, preview
from ebbtide.doctor.cards import Code
from ebbtide.doctor.records import Job
from ebbtide.doctor.refusals import explained
from ebbtide.engines.common.table import DEFERRAL_PART
from ebbtide.harness import child
from ebbtide.harness.reports import CommandError
from ebbtide_entry.command import app

MODELS = Path(__file__).parents[2] / "integration" / "models"
QWEN = str(MODELS / "qwen3_5")
STEPS, PREFILL, MAMBA_STEPS = "GDN decode and verify", "GDN prefill", "Mamba-2 decode and verify"
HOPPER = Code(90, True)
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""
FP8_CACHE, POOLING = "--kv-cache-dtype fp8", "--runner pooling --convert embed"


def require(*parts):
    return f"--additional-config '{json.dumps({'ebbtide': {'require': parts}})}'"


def case(options="", model="qwen3_5", code=HOPPER, **variables):
    return model, shlex.split(options), code, variables


CASES = {
    "plain": case(),
    "server": case(
        "--attention-backend ebbtide --port 8000 --reasoning-parser qwen3 "
        f"{MTP} {FP8_CACHE} {require('deferred_state', 'fp8_attention')}"
    ),
    "own backend": case(f"--attention-backend triton_attn {FP8_CACHE}"),
    "pooling": case(f"{POOLING} {require('deferred_state')}"),
    "pooling mamba": case(POOLING, "nemotron_h"),
    "kimi": case(model="kimi_linear"),
    "settings": case(EBBTIDE_SETTINGS='{"gdn_prefill": false}'),
    "tensor parallel": case("-tp 2"),
    "pipeline": case(f"-pp 4 {FP8_CACHE} {require('gdn_decode', 'fp8_attention')}"),
    "experts": case(f"-dp 8 --enable-expert-parallel {MTP}", "fp8_moe"),
    "connector": case(
        "--kv-transfer-config.kv_connector NixlConnector --kv-transfer-config.kv_role kv_both"
    ),
    "small cache": case("--kv-cache-memory-bytes 1M --num-gpu-blocks-override 48"),
    "other code": case(FP8_CACHE, code=Code(80, False)),
    "no code": case(code=Code(0, False)),
}
REFUSALS = {
    "unrecognized arguments: --bogus": case("--bogus"),
    "stray is neither an option": case("stray"),
    "must be divisible by tensor parallel size (3)": case("-tp 3"),
    "max_num_seqs: Input should be greater": case("--max-num-seqs 0"),
    "unknown setting 'gdn'": case(EBBTIDE_SETTINGS='{"gdn": true}'),
    "is not a valid JSON file": case(model="damaged"),
}


def doctor(*options):
    return CliRunner().invoke(app, ["doctor", *options], catch_exceptions=False)


def write_configs(folder):
    """Models with nothing but a config."""
    texts = {file.parent.name: file.read_text() for file in MODELS.glob("*/config.json")}
    experts = {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    }
    texts |= {"fp8_moe": json.dumps(json.loads(texts["qwen3_5"]) | experts), "damaged": "{"}
    for name, text in texts.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(text)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    write_configs(folder := tmp_path_factory.mktemp("models"))
    cases = {
        name: (Job(str(folder / model), options, cards.named("H100"), code), variables)
        for name, (model, options, code, variables) in (CASES | REFUSALS).items()
    }
    with pytest.MonkeyPatch.context() as patch, driver.hidden():
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        return child.run(doctor_previews.run_each, cases, lambda stage: None)


@pytest.fixture
def command(outcomes, monkeypatch):
    """Runs the command, with its child's result for the named case."""

    def run(name, *options):
        def result(work, job, announce):
            if isinstance(outcomes[name], CommandError):
                raise outcomes[name]
            return outcomes[name]

        monkeypatch.setattr(child, "run", result)
        return doctor("--model", QWEN, "--gpu", "H100", *options)

    return run


@pytest.fixture
def report(command):
    def read(name):
        result = command(name, "--json")
        assert result.exit_code in (0, 1), result.stderr
        return json.loads(result.stdout)

    return read


def rows(report, stage=0):
    return {row["name"]: row for row in report["stages"][stage]["parts"]}


def ours(report, stage=0):
    """The number of layers in which each part is ours."""
    parts = report["stages"][stage]["parts"]
    return {row["name"]: row["layers"] for row in parts if row["served_by"] == "ebbtide"}


def log_mebibytes(report):
    return int(rows(report)[DEFERRAL_PART]["detail"].partition(" MiB")[0].split()[-1])


@pytest.mark.slow
class TestPreviews:
    def test_the_whole_command_on_another_card(self, monkeypatch):
        monkeypatch.setattr(preview, "ARCHITECTURES", ("sm_80", "sm_90a"))
        options = shlex.split(f"-tp 2 --attention-backend ebbtide {require('gdn_prefill')}")
        result = doctor(*options, "--model", QWEN, "--gpu=a100", "--json")
        assert result.exit_code == 1, result.stderr
        report = json.loads(result.stdout)
        assert report["gpu"] == {"name": "A100", "capability": "8.0"}
        assert ours(report) == {STEPS: 3, DEFERRAL_PART: 3}
        assert "gdn_prefill is required, but isn't ebbtide's: needs a Hopper" in report["unmet"]

    @pytest.mark.parametrize(
        ("name", "expected"),
        [
            ("plain", {STEPS: 3, DEFERRAL_PART: 3, PREFILL: 3}),
            ("server", {STEPS: 3, DEFERRAL_PART: 3, PREFILL: 3, "attention": 2}),
            ("own backend", {STEPS: 3, DEFERRAL_PART: 3, PREFILL: 3}),
            ("pooling", {STEPS: 3, PREFILL: 3}),
            ("pooling mamba", {"Mamba-2 prefill": 4}),
            ("kimi", {"KDA decode and verify": 3, DEFERRAL_PART: 3, "KDA prefill": 3}),
            ("settings", {STEPS: 3, DEFERRAL_PART: 3}),
            ("experts", {STEPS: 3, DEFERRAL_PART: 3, PREFILL: 3}),
            ("small cache", {STEPS: 3, PREFILL: 3}),
            ("other code", {STEPS: 3, DEFERRAL_PART: 3}),
            ("no code", {}),
        ],
    )
    def test_the_parts_that_are_ours(self, report, name, expected):
        assert ours(report(name)) == expected

    @pytest.mark.parametrize(
        ("name", "part", "reason"),
        [
            ("plain", "attention", "needs --kv-cache-dtype fp8"),
            ("own backend", "attention", "another attention backend was named"),
            ("pooling", DEFERRAL_PART, "pooling"),
            ("pooling mamba", MAMBA_STEPS, "only deferred writes would be faster"),
            ("settings", PREFILL, "switched off by gdn_prefill"),
            ("small cache", DEFERRAL_PART, "no memory is left"),
            ("other code", PREFILL, "needs a Hopper GPU"),
            ("no code", STEPS, "has no code for compute capability 9.0"),
        ],
    )
    def test_a_lost_part_has_its_reason(self, report, name, part, reason):
        assert reason in rows(report(name))[part]["fallback_reason"]

    def test_a_connector_needs_no_peer(self, report):
        assert STEPS in ours(report("connector"))

    def test_a_rank_has_its_share_of_the_log(self, report):
        whole, half = map(log_mebibytes, map(report, ("plain", "tensor parallel")))
        assert half == pytest.approx(whole / 2, abs=1)

    def test_each_stage_has_a_table_and_any_can_meet_a_requirement(self, command, report):
        pipeline = report("pipeline")
        assert [ours(pipeline, stage).get(STEPS) for stage in range(4)] == [1, 1, 1, None]
        assert ours(pipeline, 3) == {"attention": 1}
        assert pipeline["passed"]
        assert "Pipeline stage 3" in command("pipeline").stdout

    def test_only_a_required_part_decides_the_exit_code(self, command):
        assert command("no code").exit_code == command("server").exit_code == 0
        result = command("pooling")
        assert result.exit_code == 1
        assert "FAILED  deferred_state is required, but isn't ebbtide's: pooling" in result.stdout

    def test_the_table_is_printed_as_it_is_logged(self, command, report):
        table = report("pooling")["stages"][0]["table"]
        assert "deferred state writes are off" in table.splitlines()[0]
        assert table in command("pooling").stdout

    def test_the_notes_say_what_is_left_to_start_up(self, report):
        assert report("server")["notes"] == [preview.LOG_NOTE, preview.MEMORY_NOTE]
        assert preview.LOG_NOTE not in report("pooling")["notes"]
        assert preview.SELF_CHECK_NOTE in report("other code")["notes"]

    def test_a_line_that_would_leave_ebbtide_off_gets_a_note(self, report, monkeypatch):
        assert "don't select ebbtide" in report("plain")["notes"][0]
        monkeypatch.setenv("EBBTIDE", "1")
        assert report("plain")["notes"][0] == preview.LOG_NOTE

    @pytest.mark.parametrize("message", REFUSALS)
    def test_what_vllm_refuses_is_explained_in_a_line(self, command, message):
        result = command(message)
        assert result.exit_code == 2
        (line,) = result.stderr.splitlines()
        assert message in line


@pytest.mark.parametrize(
    ("installed", "options", "message"),
    [
        ("vllm", ["--engine=SGLang"], "needs SGLang, which the `sglang` extra brings"),
        ("sglang", [], "the `vllm` extra brings; for SGLang, add --engine sglang"),
    ],
)
def test_a_missing_engine_is_named(installed, options, message, monkeypatch):
    monkeypatch.setattr(preview, "installed_version", {installed: "1.0"}.get)
    result = doctor("--model", QWEN, "--gpu=H100", *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_an_error_without_a_message_is_placed():
    message = "it failed: AssertionError in test_an_error"
    with pytest.raises(CommandError, match=message), explained("it failed"):
        raise AssertionError
