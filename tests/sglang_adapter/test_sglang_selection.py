"""Discovery, the flag and the hooks, against the real package."""

import argparse
import json
import pickle
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import flagship_configs
import pytest
import sglang
import typer
from launches import FLAG, MTP, resolve, start_scheduler
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.server_args import ServerArgs

from checkpoints import NEMOTRON, QWEN
from ebbtide.cli.misspellings import refuse_misspelt_options
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.source import Source
from ebbtide.engines.sglang import api, patches, selection
from ebbtide.engines.sglang.versions import SGLANG
from ebbtide.harness.reports import CommandError
from ebbtide.parity import in_sglang
from ebbtide.parity.records import Job
from ebbtide_entry.command import app
from ebbtide_entry.plugins import register_in_sglang

FP8 = "--kv-cache-dtype=fp8_e4m3"
NGRAM = "--speculative-algorithm=NGRAM"


def test_the_plugin_is_discovered_and_has_every_name():
    assert "ebbtide" in metadata.entry_points(group="sglang.srt.plugins").names
    source = Source(Path(sglang.__path__[0]).parent)
    assert [name for name in (*api.NAMES, *SGLANG.behaviours) if not source.find(name)] == []
    assert "sglang.srt.mem_cache.memory_pool:MambaPool.State.temporal" in api.NAMES
    assert SGLANG.refusal_reason() is None


def test_every_patch_and_layer_class_is_declared():
    from ebbtide.engines.sglang.layers.families import DELTA_LAYERS

    assert {patches.PUBLISH, *(patch.target for patch in patches.table())} <= set(api.NAMES)
    for path, layer_class in DELTA_LAYERS.items():
        name = ":".join(path.rsplit(".", 1))
        members = "attn", layer_class.method, layer_class.norm, layer_class.out_proj
        assert {f"{name}.{member}" for member in members if member} <= set(api.NAMES)


@pytest.mark.parametrize("model", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
@pytest.mark.parametrize("options", [[], MTP, [FP8, "--page-size=1"]], ids=str)
def test_the_flag_changes_nothing_that_sglang_resolves(options, model):
    stock, ours = (resolve(*flag, *options, "--random-seed=0", model=model) for flag in ([], FLAG))
    assert (selection.settings_of(stock), selection.settings_of(ours)) == (None, Settings())
    resolved = ours.resolved_dict()
    assert resolved == stock.resolved_dict()
    assert resolved["attention_backend"] == "fa3"
    assert not resolved["disable_overlap_schedule"]
    assert not resolved["disable_radix_cache"]
    assert resolved["mamba_radix_cache_strategy"] == "extra_buffer"


@pytest.mark.parametrize(
    ("options", "settings", "is_chosen"),
    [
        ([], "", True),
        ([], '{"fp8_attention": false}', False),
        (["--kv-cache-dtype=auto"], "", False),
        (["--dtype=float16"], "", False),
        (["--speculative-eagle-topk=2", "--page-size=1"], "", False),
        (["--prefill-attention-backend=triton"], "", False),
    ],
)
def test_drafts_on_large_pages_keep_our_attention(options, settings, is_chosen, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", settings)
    given = [*MTP, FP8, "--page-size=64", *options]
    stock, ours = (resolve(*x, *given).resolved_dict()["attention_backend"] for x in ([], FLAG))
    assert stock != "fa3"
    assert ours == ("fa3" if is_chosen else stock)


@pytest.mark.parametrize(("model", "options"), [(QWEN, MTP), (NEMOTRON, [])], ids=["mtp", "plain"])
def test_an_fp8_cache_gets_pages_as_if_they_were_given(model, options, log):
    line = [*FLAG, FP8, *options, "--random-seed=0"]
    chosen, given = (resolve(*line, *x, model=model) for x in ([], ["--page-size=64"]))
    assert chosen.resolved_dict() == given.resolved_dict()
    assert {x.getMessage() for x in log.records} == {
        "ebbtide: using --page-size 64, for its FP8 attention"
    }


@pytest.mark.parametrize(
    ("options", "page_size"),
    [
        ("--page-size=32", 32),
        ("--disable-radix-cache", 64),
        ("--chunked-prefill-size=-1", 64),
        ("--speculative-algorithm=NEXTN", 64),
        (f"{NGRAM} --speculative-ngram-max-bfs-breadth=1", 64),
        # Our attention wouldn't serve.
        ("--kv-cache-dtype=auto", 1),
        ("--decode-attention-backend=triton", 1),
        ("--enable-deterministic-inference", 1),
        (" ".join([*MTP, "--speculative-eagle-topk=2", "--prefill-attention-backend=fa3"]), 1),
        (NGRAM, 1),
        # SGLang would refuse the pages, or another server would have to agree.
        ("--disable-overlap-schedule", 1),
        ("--mamba-track-interval=100", 1),
        ("--chunked-prefill-size=1000", 1),
        ("--chunked-prefill-size=192 --tp-size=2 --attn-dp-size=2", 1),
        ("--disaggregation-mode=prefill", 1),
    ],
)
def test_pages_are_chosen_only_where_they_help_and_fit(options, page_size):
    assert resolve(*FLAG, FP8, *options.split()).resolved_dict()["page_size"] == page_size


@pytest.mark.parametrize(
    ("config", "page_size"), [({}, 64), ({"head_dim": 96}, 1), ({"sliding_window": 512}, 1)]
)
def test_a_plain_transformers_pages(config, page_size, tmp_path):
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(llama | config))
    assert resolve(*FLAG, FP8, model=tmp_path).resolved_dict()["page_size"] == page_size


def test_a_sparse_attention_keeps_sglangs_choice_of_backend(tmp_path):
    model = flagship_configs.write("qwen4_exp", tmp_path)
    given = [*MTP, FP8]
    stock, ours = (resolve(*flag, *given, model=model).resolved_dict() for flag in ([], FLAG))
    assert ours["attention_backend"] == stock["attention_backend"] != "fa3"


def test_the_flag_goes_with_another_attention_backend():
    phases = ["--prefill-attention-backend=triton", "--decode-attention-backend=triton"]
    ours = resolve(*FLAG, *phases)
    assert selection.settings_of(ours)
    assert ours.resolved_dict()["attention_backend"] == "triton"


def test_a_phase_cannot_name_ebbtide():
    with pytest.raises(ValueError, match="not --decode-attention-backend"):
        resolve("--decode-attention-backend=ebbtide")


def test_settings_reach_the_scheduler(monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"gdn_prefill": false}')
    start_scheduler(*FLAG)
    monkeypatch.delenv("EBBTIDE_SETTINGS")
    assert selection.current_settings() == Settings(gdn_prefill=False)
    assert {patch.target.replace(":", ".") for patch in patches.table()} <= HookRegistry._patched


@pytest.mark.parametrize(
    ("text", "message"),
    [("{gdn", "EBBTIDE_SETTINGS isn't JSON"), ('{"gnd_prefill": false}', "unknown setting")],
)
def test_bad_settings(text, message, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", text)
    with pytest.raises(ValueError, match=message):
        resolve(*FLAG)


def test_the_extra_the_image_the_makefile_and_the_docs_agree_with_the_adapter():
    root, newest = Path(__file__).parents[2], SGLANG.tested[-1]
    assert all(map(SGLANG.supports, SGLANG.tested))
    for file, text in {
        "pyproject.toml": f'sglang = ["sglang{SGLANG.supported}"]',
        "docker/sglang.Dockerfile": f"BASE=lmsysorg/sglang:v{newest}\n",
        "Makefile": f" sglang=={newest} ",
        "docs/reference/support.md": f"| `{SGLANG.supported}` | {', '.join(SGLANG.tested)} |",
    }.items():
        assert text in (root / file).read_text(), file


def test_only_releases_of_the_series_are_supported():
    releases = ["1.0.1", "1.0.1.post1", "1.0.1+cu130", "1.0.2"]
    others = ["0.5.23", "1.0.0", "1.0.2rc1", "1.0.2.dev7+gabc1234", "1.1.0", "0.0.0.dev0"]
    assert list(filter(SGLANG.supports, releases + others)) == releases


def test_a_patch_release_starts_where_the_contract_holds(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.0.2")
    monkeypatch.setattr(api, "NAMES", [patches.PUBLISH])  # since reading all of them is slow
    assert selection.settings_of(resolve(*FLAG)) == Settings()


def test_an_untested_version_needs_consent(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    with pytest.raises(ValueError, match=r"1\.1\.0 is untested; .* sglang>=1\.0\.1,<1\.1\. Run"):
        resolve(*FLAG)
    assert selection.settings_of(resolve()) is None
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"allow_untested_engine": true}')
    assert selection.settings_of(resolve(*FLAG))


def test_a_missing_name_is_refused_whatever_is_allowed(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.0.3")
    monkeypatch.setattr(api, "NAMES", [*api.NAMES, "sglang.srt.runtime_context:gone"])
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"allow_untested_engine": true}')
    with pytest.raises(ValueError, match=r"lacks .*:gone.*pip install sglang==1.0.1.*ebbtide$"):
        resolve(*FLAG)


def test_a_release_that_cannot_register_our_hooks_is_told_which_to_install(monkeypatch, log):
    monkeypatch.setattr(sglang, "__version__", "0.5.23")
    monkeypatch.setattr(api, "NAMES", ["sglang.srt.runtime_context:gone"])
    monkeypatch.setattr(patches, "FIRST_STEP", "a_step_that_is_gone")
    monkeypatch.setattr(patches, "register", patches.register.__wrapped__)
    refusal = (
        "ebbtide can't load: SGLang 0.5.23 lacks sglang.srt.runtime_context:gone, which ebbtide "
        "needs. Run `pip install sglang==1.0.1`, or start without ebbtide"
    )
    register_in_sglang()
    assert f"{refusal}. Until then, --attention-backend ebbtide is unavailable" in log.text
    monkeypatch.setenv("EBBTIDE", "1")
    with pytest.raises(SystemExit) as stop:
        register_in_sglang()
    assert stop.value.code == refusal


@pytest.mark.parametrize("backend", [[], ["--attention-backend=triton"]], ids=str)
def test_the_variable_selects_and_leaves_the_backend_to_the_user(backend, monkeypatch):
    options = [*backend, *MTP, "--random-seed=0"]
    stock = resolve(*options)
    monkeypatch.setenv("EBBTIDE", "True")
    ours = resolve(*options)
    assert (selection.settings_of(stock), selection.settings_of(ours)) == (None, Settings())
    assert ours.resolved_dict() == stock.resolved_dict()


def test_settings_without_a_selection_are_never_ignored(monkeypatch, log):
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"gdn_prefill": false}')
    resolve()
    assert "ebbtide has settings but is off" in log.text
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"require": ["gdn_decode"]}')
    with pytest.raises(ValueError, match="but it is off"):
        resolve()
    monkeypatch.setenv("EBBTIDE", "0")
    assert selection.settings_of(resolve()) is None


def test_a_hook_that_does_not_apply_stops_the_scheduler(monkeypatch):
    gone = "sglang.srt.runtime_context.renamed_function"
    monkeypatch.setattr(patches, "table", lambda: [patches.Patch(gone, print)])
    with pytest.raises(RuntimeError, match=f"the hook on {gone} didn't apply"):
        start_scheduler(*FLAG)
    del HookRegistry._hooks[gone]


def doubled(x):
    return 2 * x


def test_a_target_that_another_plugin_has_patched_gets_each_hook_once():
    target = f"{__name__}.doubled"
    HookRegistry.register(target, lambda result, x: result + 1, HookType.AFTER)
    HookRegistry.apply_hooks()
    for _ in range(2):
        patches.attach([patches.Patch(target, lambda original, x: 10 * original(x))])
    assert doubled(3) == 70


@pytest.mark.slow
def test_a_process_is_hooked_only_by_arguments_that_select_ebbtide(tmp_path):
    for name, options in (("stock", []), ("ours", FLAG)):
        (tmp_path / name).write_bytes(pickle.dumps(resolve(*options)))
    script = """
import pickle, torch
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
pickle.load(open("stock", "rb"))
assert not HookRegistry._patched
pickle.load(open("ours", "rb"))
assert HookRegistry._patched == {"sglang.srt.runtime_context.publish"}
assert not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("backend", ["fa3", "triton"])
def test_parity_gives_both_runs_the_same_options(backend):
    options = ["--device=cuda", f"--attention-backend={backend}", "--max-running-requests=8"]
    for selected in (False, True):
        arguments = in_sglang.server_arguments(Job(str(QWEN), [], 1, 100, options, selected))
        arguments.resolve_once()
        assert bool(selection.settings_of(arguments)) == selected
        resolved = arguments.resolved_dict()
        assert (resolved["attention_backend"], resolved["max_running_requests"]) == (backend, 8)


def test_no_option_of_sglang_is_taken_for_a_misspelling():
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    command = typer.main.get_command(app).commands["parity"]
    passed_on = parser._option_string_actions.keys() - {n for x in command.params for n in x.opts}
    assert len(passed_on) > 100
    refuse_misspelt_options(SimpleNamespace(command=command, args=passed_on))


def test_parity_names_an_option_that_sglang_refuses():
    with pytest.raises(CommandError, match=r"SGLang refuses the options: .*--no-such"):
        in_sglang.server_arguments(Job(str(QWEN), [], 1, 100, ["--no-such"], True))
