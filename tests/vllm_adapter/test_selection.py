"""What the flag, the environment and the settings do to vLLM's config."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from engine_configs import FLAG, NEMOTRON, QWEN, make_config, mtp, save_config
from vllm.config import AttentionConfig, VllmConfig, replace, set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention import selector

from ebbtide.engines.common.settings import Settings
from ebbtide.engines.vllm.selection import settings_of

IDLE = "ebbtide has settings but is off; add --attention-backend ebbtide, or set EBBTIDE=1"


def test_the_command_line_selects_and_configures():
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    extra = json.dumps({"ebbtide": {"gdn_decode": False}})
    line = ["--model", QWEN, "--attention-backend", "ebbtide", "--additional-config", extra]
    config = AsyncEngineArgs.from_cli_args(parser.parse_args(line)).create_engine_config()
    assert settings_of(config) == Settings(gdn_decode=False)


def model_options(kind, folder):
    if kind == "mla":
        config = transformers.DeepseekV3Config(num_hidden_layers=1)
        return {"model": save_config(folder, config, "DeepseekV3ForCausalLM")}
    if kind == "attention-free":
        config = transformers.Mamba2Config(num_hidden_layers=1)
        return {"model": save_config(folder, config, "Mamba2ForCausalLM")}
    return {"drafter": {"speculative_config": mtp()}, "nemotron": {"model": NEMOTRON}}.get(kind, {})


@pytest.mark.parametrize("kind", ["qwen", "nemotron", "mla", "attention-free", "drafter"])
def test_attention_gets_the_backend_that_vllm_would_choose(kind, tmp_path, monkeypatch):
    options = model_options(kind, tmp_path)
    plain, selected = make_config(**options), make_config(**options, **FLAG)
    assert settings_of(selected)
    assert selected.attention_config == plain.attention_config
    assert selected.cache_config == plain.cache_config
    if kind == "drafter":
        assert selected.speculative_config.attention_backend is None

    monkeypatch.setattr(selector, "_cached_get_attn_backend", lambda **request: request)
    requests = []
    for config in (plain, selected):
        with set_current_vllm_config(config):
            requests.append(selector.get_attn_backend(128, torch.bfloat16, "auto", kind == "mla"))
    assert requests[0] == requests[1]
    assert requests[1]["backend"] is None


def test_the_name_is_understood_wherever_a_backend_can_be_named():
    load_general_plugins()
    config = make_config(speculative_config=mtp(attention_backend="ebbtide"))
    assert settings_of(config)
    assert config.speculative_config.attention_backend is None

    given = AttentionConfig(backend="TRITON_ATTN", backend_per_kind={"mamba": "ebbtide"})
    config = make_config(attention_config=given)
    assert settings_of(config)
    assert config.attention_config.backend.name == "TRITON_ATTN"
    assert config.attention_config.backend_per_kind == {}


def test_the_callers_settings_do_not_carry_the_flag_to_another_engine(log):
    extra = {"ebbtide": {}}
    make_config(additional_config=extra, **FLAG)
    assert settings_of(make_config(additional_config=extra)) is None
    assert log == [IDLE]


def test_selection_is_part_of_the_compile_cache_key():
    assert make_config(**FLAG).compile_factors() != make_config().compile_factors()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gdn": False}, "unknown setting 'gdn'; the known ones are gdn_decode, allow_untested"),
        ({"gdn_decode": "no"}, "'gdn_decode' must be true or false"),
        ({"require": ["deferred"]}, "'require' must be a list of parts among gdn_decode, "),
        ({"require": True}, "'require' must be a list"),
        ({"require": ["gdn_decode"], "gdn_decode": False}, "both required and switched off"),
        (False, "settings must be an object"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        make_config(additional_config={"ebbtide": settings}, **FLAG)


@pytest.mark.parametrize("backend", [None, "TRITON_ATTN"])
@pytest.mark.parametrize("value", ["1", "true", "True", " YES\r\n", "on"])
def test_the_variable_selects_and_leaves_the_backend_to_the_user(value, backend, monkeypatch):
    plain = make_config(attention_backend=backend)
    monkeypatch.setenv("EBBTIDE", value)
    config = make_config(attention_backend=backend)
    assert settings_of(config) == Settings()
    assert config.attention_config == plain.attention_config


@pytest.mark.parametrize("value", ["0", "False", "off", ""])
def test_a_false_variable_leaves_it_to_the_flag(value, monkeypatch):
    monkeypatch.setenv("EBBTIDE", value)
    assert settings_of(make_config()) is None
    assert settings_of(make_config(**FLAG))


def test_a_variable_that_is_no_switch_is_refused(monkeypatch):
    monkeypatch.setenv("EBBTIDE", '{"gdn_decode": false}')
    with pytest.raises(ValueError, match=r"EBBTIDE must be 1 or 0.*go in EBBTIDE_SETTINGS"):
        make_config()


def test_the_variable_selects_a_config_that_is_built_by_hand(monkeypatch):
    model = make_config().model_config
    monkeypatch.setenv("EBBTIDE", "1")
    assert settings_of(VllmConfig(model_config=model))
    assert settings_of(VllmConfig()) is None  # vLLM makes such ones for its own use


def test_settings_in_the_config_override_the_environments(monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"gdn_prefill": false, "kda_prefill": false}')
    config = make_config(additional_config={"ebbtide": {"kda_prefill": True}}, **FLAG)
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"mamba_decode": false}')  # as on another machine
    monkeypatch.setenv("EBBTIDE", "1")
    assert settings_of(replace(pickle.loads(pickle.dumps(config)))) == Settings(gdn_prefill=False)


def test_the_environments_settings_are_part_of_the_compile_cache_key(monkeypatch):
    usual = make_config(**FLAG).compile_factors()
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"fp8_attention": false}')
    assert make_config(**FLAG).compile_factors() != usual


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{gdn_decode: false}", "EBBTIDE_SETTINGS isn't JSON"),
        ('["gdn_decode"]', "EBBTIDE_SETTINGS must be an object"),
        ('{"ebbtide": {"gdn_decode": false}}', "unknown setting 'ebbtide'"),
    ],
)
def test_bad_settings_in_the_environment_stop_only_ebbtide(text, message, monkeypatch, log):
    monkeypatch.setenv("EBBTIDE_SETTINGS", text)
    with pytest.raises(ValueError, match=message):
        make_config(**FLAG)
    assert settings_of(make_config()) is None
    assert log.level == "WARNING"


@pytest.mark.parametrize(
    "extra",
    [
        {"Ebbtide": {"gdn_decode": False}},
        {"ebtide": {"gdn_decode": False}},
        {"ebbtide ": {"gdn_decode": False}},
        {"ebb_tide": {"gdn_decode": False}},
        {"EBBTIDE_SETTINGS": {"gdn_decode": False}},
        {"gdn_decode": False},
        {"require": ["deferred_state"]},
        {"ebbtide.gdn_decode": False},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_a_misplaced_setting_is_never_ignored(extra, log):
    message = f"the key {next(iter(extra))!r} in additional_config has no effect"
    with pytest.raises(ValueError, match=message):
        make_config(additional_config=extra, **FLAG)
    make_config(additional_config=extra)
    assert message in log[-1]


def test_other_keys_are_left_to_their_owners(log):
    extra = {"gdn_prefill_backend": "triton", "decode_backend": "auto", "tide": 1, "policy": {}}
    assert make_config(additional_config=extra, **FLAG).additional_config.items() >= extra.items()
    assert not log


def test_the_dotted_command_line_configures():
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    line = ["--model", QWEN, "--attention-backend=EbbTide"]
    line += ["--additional-config.ebbtide.gdn_prefill", "false"]
    line += ["--additional-config.ebbtide.require", "deferred_state"]
    config = AsyncEngineArgs.from_cli_args(parser.parse_args(line)).create_engine_config()
    assert settings_of(config) == Settings(gdn_prefill=False, require=("deferred_state",))


@pytest.mark.parametrize("in_environment", [False, True])
def test_a_requirement_stops_an_engine_that_forgot_the_flag(in_environment, monkeypatch, log):
    settings, options = {"require": ["deferred_state"]}, {}
    if in_environment:
        monkeypatch.setenv("EBBTIDE_SETTINGS", json.dumps(settings))
    else:
        options["additional_config"] = {"ebbtide": settings}
    with pytest.raises(ValueError, match=r"require \['deferred_state'\], but it is off"):
        make_config(**options)
    monkeypatch.setenv("EBBTIDE", "0")
    assert settings_of(make_config(**options)) is None
    assert not log


@pytest.mark.slow
def test_a_spawned_process_is_patched_only_by_a_config_that_selects_ebbtide():
    script = """
import pickle, sys, torch
from vllm.v1.core.sched.scheduler import Scheduler
named, plain = pickle.load(sys.stdin.buffer)
assert named.backend.name == "EBBTIDE"
assert not hasattr(Scheduler.schedule, "__wrapped__")
config = pickle.load(sys.stdin.buffer)
assert hasattr(Scheduler.schedule, "__wrapped__")
assert sys.modules["ebbtide.engines.vllm.selection"].settings_of(config)
assert not torch.cuda.is_initialized()
layers = {f"ebbtide.engines.vllm.layers.{kind}" for kind in ("gdn", "kda", "mamba")}
assert not layers & set(sys.modules)
"""
    config = make_config(**FLAG)
    sent = pickle.dumps((AttentionConfig(backend="ebbtide"), make_config())) + pickle.dumps(config)
    subprocess.run([sys.executable, "-c", script], input=sent, check=True)
