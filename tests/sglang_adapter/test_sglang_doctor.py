"""`ebbtide doctor --model` for SGLang. integration/ compares it with real start-ups."""

import json
import shlex
import shutil
from pathlib import Path

import flagship_configs
import pytest
import sglang_previews
from typer.testing import CliRunner

from ebbtide.doctor import cards, driver, preview
from ebbtide.doctor.cards import Code
from ebbtide.doctor.records import Job
from ebbtide.engines.common.table import DEFERRAL_PART
from ebbtide.harness import child
from ebbtide.harness.reports import CommandError
from ebbtide_entry.command import app

pytestmark = pytest.mark.slow

MODELS = Path(__file__).parents[2] / "integration" / "models"
HOPPER = Code(90, True)
MTP = "--speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1"
FP8_CACHE = "--kv-cache-dtype fp8_e4m3"


def case(options, model="qwen3_5", code=HOPPER, **settings):
    return model, shlex.split(options), code, {"EBBTIDE_SETTINGS": json.dumps(settings)}


CASES = {
    "server": case(
        f"--attention-backend ebbtide {MTP} {FP8_CACHE} --port 8000",
        require=["deferred_state", "fp8_attention"],
    ),
    "ranks": case(
        f"--tp-size 2 --nnodes 2 --attention-backend flashinfer {MTP} {FP8_CACHE}",
        "nemotron_h",
        Code(80, False),
    ),
    "pipeline": case(
        f"--pp-size 2 {FP8_CACHE} --page-size 1", require=["fp8_attention", "deferred_state"]
    ),
}
CASES |= {model: case(f"--tp-size 8 {MTP}", model) for model in flagship_configs.CONFIGS}
REFUSALS = {
    "unrecognized arguments: --bogus": case("--bogus"),
    "unknown setting 'gdn'": case("", gdn=True),
    "would download a/b/c.gguf": case("--speculative-draft-model-path a/b/c.gguf"),
}


@pytest.fixture(scope="module")
def previews(tmp_path_factory):
    """Each case's job and result, for models with nothing but a config."""
    folder, cases = tmp_path_factory.mktemp("configs"), {}
    for name, (model, options, code, variables) in (CASES | REFUSALS).items():
        (folder / model).mkdir(exist_ok=True)
        if model in flagship_configs.CONFIGS:
            flagship_configs.write(model, folder / model)
        else:
            shutil.copy(MODELS / model / "config.json", folder / model)
        job = Job(str(folder / model), options, cards.named("H100"), code, "sglang")
        cases[name] = job, variables
    with pytest.MonkeyPatch.context() as patch, driver.hidden():
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
        results = child.run(sglang_previews.run_each, cases, lambda stage: None)
    return {name: (job, results[name]) for name, (job, _) in cases.items()}


@pytest.fixture
def command(previews, monkeypatch):
    """Runs the command on a case's result."""

    def run(name, *options):
        job, result = previews[name]

        def give_result(work, given, announce):
            assert (work.__module__, given.options) == ("ebbtide.doctor.in_sglang", job.options)
            if isinstance(result, CommandError):
                raise result
            return result

        monkeypatch.setattr(child, "run", give_result)
        line = ["doctor", "--engine=sglang", "--gpu=H100", "--model", job.model, *job.options]
        return CliRunner().invoke(app, [*line, *options], catch_exceptions=False)

    return run


def rows_of(stage):
    return {part["name"]: part for part in stage["parts"]}


def test_a_servers_line_gives_its_table(command):
    result = command("server", "--json")
    report = json.loads(result.stdout)
    (stage,) = report["stages"]
    assert result.exit_code == 0
    assert {name: (x["layers"], x["served_by"]) for name, x in rows_of(stage).items()} == {
        **dict.fromkeys(("GDN decode", "GDN verify", DEFERRAL_PART, "GDN prefill"), (3, "ebbtide")),
        "attention": (1, "ebbtide"),
    }
    assert rows_of(stage)["attention"]["detail"] == ""
    assert report["engine"].startswith("SGLang ")
    assert report["notes"] == [preview.SGLANG_NOTE, preview.MEMORY_NOTE]
    assert stage["table"] in command("server").stdout


def test_one_rank_of_mamba_beside_a_named_backend(command):
    report = json.loads(command("ranks", "--json").stdout)
    rows = rows_of(*report["stages"])
    assert rows["Mamba-2 decode and verify"]["served_by"] == "ebbtide"
    assert rows[DEFERRAL_PART]["served_by"] == "ebbtide"
    assert "backend is FlashInferAttnBackend, not" in rows["attention"]["fallback_reason"]
    assert "don't select ebbtide yet" in report["notes"][0]
    assert preview.SELF_CHECK_NOTE in report["notes"]


def test_each_stage_has_a_table_and_requires_the_parts_that_it_has(command):
    result = command("pipeline", "--json")
    report = json.loads(result.stdout)
    first, last = map(rows_of, report["stages"])
    assert "attention" not in first
    assert "prefill needs a --page-size" in last["attention"]["detail"]
    assert result.exit_code == 1
    assert report["unmet"].startswith("deferred_state is required")
    assert "fp8_attention" not in report["unmet"]


@pytest.mark.parametrize(
    ("model", "left"),
    [
        ("glm5_next", {"attention": "DeepseekSparseAttnBackend", "KDA prefill": "prefill graph"}),
        ("kimi_k3", {"attention": "isn't a plain one"}),
        ("bailing_hybrid", {"attention": "isn't a plain one"}),
        ("qwen4_exp", {"attention": "QwenSparseAttnBackend"}),
    ],
)
def test_what_a_flagship_on_8_ranks_leaves_to_sglang(command, model, left):
    rows = rows_of(*json.loads(command(model, "--json").stdout)["stages"])
    assert all(reason in rows.pop(name)["fallback_reason"] for name, reason in left.items())
    assert {(x["layers"], x["served_by"]) for x in rows.values()} == {(3, "ebbtide")}
    assert DEFERRAL_PART in rows


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_is_explained_in_a_line(command, message):
    result = command(message)
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert message in line
