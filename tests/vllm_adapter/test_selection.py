"""What the flag does to vLLM's config, and what it leaves alone."""

import json
import logging
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
import vllm
from engine_configs import KDA_CONFIG, KIMI, NEMOTRON, QWEN, make_config, make_gdn, mtp, save_config
from vllm.config import AttentionConfig, set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention import selector
from vllm.v1.worker.worker_base import WorkerWrapperBase

import ebbtide.vllm
from ebbtide.adapters import rules
from ebbtide.settings import Settings
from ebbtide.vllm import contract, delta_layer, families, gdn_layer, kda_layer, prefill_choice
from ebbtide.vllm.selection import settings_of

FLAG = {"attention_backend": "ebbtide"}


@pytest.fixture
def log():
    """Our messages. vLLM's logger doesn't propagate to caplog."""
    make_config()  # a process's first one removes the logger's handlers
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    ebbtide.vllm.logger.addHandler(handler)
    yield messages
    ebbtide.vllm.logger.removeHandler(handler)


@pytest.fixture
def start(as_on_a_gpu, single_rank, log):
    """Takes a worker through start-up with one layer; gives the layer and what was logged."""

    def run(config, layer_class=stock.QwenGatedDeltaNetAttention):
        worker = WorkerWrapperBase()
        worker.vllm_config, worker._worker_extension_cls = config, None
        worker.worker = SimpleNamespace(init_device=list, initialize_from_config=str)
        as_on_a_gpu(worker.init_device)
        layer = make_gdn(layer_class, config)
        as_on_a_gpu(worker.initialize_from_config, [None])
        return layer, " ".join(" ".join(log).split())

    return run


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
    assert log == ["ebbtide has settings but is off; add --attention-backend ebbtide"]


def test_selection_is_part_of_the_compile_cache_key():
    assert make_config(**FLAG).compile_factors() != make_config().compile_factors()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gdn": False}, "unknown setting 'gdn'; the known ones are gdn_decode, allow_untested"),
        ({"gdn_decode": "no"}, "'gdn_decode' must be true or false"),
        (False, "settings must be an object"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        make_config(additional_config={"ebbtide": settings}, **FLAG)


@pytest.mark.slow
def test_a_spawned_process_reads_the_config_and_leaves_cuda_alone():
    config = make_config(**FLAG)
    script = """
import pickle, sys, torch
named, config = pickle.load(sys.stdin.buffer)
assert named.backend.name == "EBBTIDE"
assert sys.modules["ebbtide.vllm.selection"].settings_of(config)
assert not torch.cuda.is_initialized()
assert not {f"ebbtide.vllm.{kind}_layer" for kind in ("gdn", "kda", "mamba")} & set(sys.modules)
"""
    sent = pickle.dumps((AttentionConfig(backend="ebbtide"), config))
    subprocess.run([sys.executable, "-c", script], input=sent, check=True)


def test_selected_then_not(start, log):
    layer, table = start(make_config(**FLAG))
    assert type(layer) is gdn_layer.EbbtideGatedDeltaNet
    assert "GDN decode and verify 1 ebbtide deferred state writes 1 off" in table
    on_hopper = not prefill_choice.why_no_chunks(torch.bfloat16, 128, 128)
    assert f"GDN prefill 1 {'ebbtide' if on_hopper else 'vLLM'}" in table

    log.clear()
    config = make_config()
    layer, table = start(config)
    assert type(layer) is stock.QwenGatedDeltaNetAttention
    assert (table, config.additional_config) == ("", {})


def test_a_part_can_be_switched_off(start):
    layer, table = start(make_config(additional_config={"ebbtide": {"gdn_decode": False}}, **FLAG))
    assert type(layer) is stock.QwenGatedDeltaNetAttention
    assert "GDN decode and verify 1 vLLM switched off by gdn_decode" in table
    assert "GDN prefill 1 vLLM switched off by gdn_decode" in table


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"additional_config": {"ebbtide": {"gdn_prefill": False}}}, "switched off by gdn_prefill"),
        ({"gdn_prefill_backend": "triton"}, "--gdn-prefill-backend is triton"),
        ({"hf_overrides": {"linear_key_head_dim": 64}}, "head sizes 64 and 128 aren't both 128"),
        ({"dtype": "float16"}, "needs --dtype bfloat16"),
    ],
)
def test_prefill_alone_can_stay_with_vllm(options, reason, start):
    _, table = start(make_config(**options, **FLAG))
    assert "GDN decode and verify 1 ebbtide" in table
    assert f"GDN prefill 1 vLLM {reason}" in table


@pytest.mark.parametrize(
    ("label", "model", "layer_class"),
    [("GDN", QWEN, stock.QwenGatedDeltaNetAttention), ("KDA", KIMI, KimiGatedDeltaNetAttention)],
    ids=["gdn", "kda"],
)
def test_prefill_needs_hopper(label, model, layer_class, start, monkeypatch):
    gpu = SimpleNamespace(is_available=lambda: True, current_device=lambda: 0)
    monkeypatch.setattr(rules, "torch", SimpleNamespace(cuda=gpu, bfloat16=torch.bfloat16))
    monkeypatch.setattr(rules, "has_warpgroup_mma", lambda gpu: False)
    _, table = start(make_config(model, **FLAG), layer_class)
    assert f"{label} decode and verify 1 ebbtide" in table
    assert f"{label} prefill 1 vLLM needs a Hopper GPU" in table


def test_kda_selected_then_not(start, any_prefill):
    layer, table = start(make_config(KIMI, **FLAG), KimiGatedDeltaNetAttention)
    assert type(layer) is kda_layer.EbbtideKimiDeltaAttention
    assert "KDA decode and verify 1 ebbtide deferred state writes 1" in table
    assert "KDA prefill 1 ebbtide" in table

    layer, _ = start(make_config(KIMI), KimiGatedDeltaNetAttention)
    assert type(layer) is KimiGatedDeltaNetAttention


@pytest.mark.parametrize(
    ("extra", "steps", "reason"),
    [
        ({"ebbtide": {"kda_decode": False}}, "vLLM", "switched off by kda_decode"),
        ({"ebbtide": {"kda_prefill": False}}, "ebbtide", "switched off by kda_prefill"),
        ({"kda_prefill_backend": "triton"}, "ebbtide", "--kda-prefill-backend is triton"),
    ],
)
def test_kda_can_be_left_to_vllm(extra, steps, reason, start):
    _, table = start(make_config(KIMI, additional_config=extra, **FLAG), KimiGatedDeltaNetAttention)
    assert f"KDA decode and verify 1 {steps}" in table
    assert f"KDA prefill 1 vLLM {reason}" in table


def test_glms_layers_are_listed_as_vllms(start):
    from vllm.models.glm5next.common.kda import Glm5NextLinearAttention

    sizes = {"linear_head_dim": 128, "linear_num_heads": 4, "linear_conv_kernel_dim": 4}
    config = make_config(KIMI, hf_overrides=sizes | {"linear_lower_bound": -5.0}, **FLAG)
    layer, table = start(config, Glm5NextLinearAttention)
    assert type(layer) is Glm5NextLinearAttention
    assert table.endswith("by Glm5NextLinearAttention 1 vLLM (GDN_ATTN) ebbtide doesn't serve it")


def test_kimi_k3s_layers_are_listed_as_vllms(start):
    from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention

    kda = KDA_CONFIG | {"use_full_rank_gate": True, "gate_lower_bound": -5.0}
    config = make_config(KIMI, hf_overrides={"linear_attn_config": kda}, **FLAG)
    layer, table = start(config, KimiK3DeltaAttention)
    assert type(layer) is KimiK3DeltaAttention
    assert table.endswith("by KimiK3DeltaAttention 1 vLLM (KIMI_K3_KDA) ebbtide doesn't serve it")


def test_olmos_layers_are_listed_as_vllms(start, tmp_path):
    from vllm.model_executor.layers.mamba.gdn import olmo_gdn_linear_attn as olmo

    config = transformers.OlmoHybridConfig(linear_allow_neg_eigval=False)  # as a CPU needs
    model = save_config(tmp_path, config, "OlmoHybridForCausalLM")
    with torch.device("meta"):
        layer, table = start(make_config(model, **FLAG), olmo.OlmoHybridGatedDeltaNetAttention)
    assert type(layer) is olmo.OlmoHybridGatedDeltaNetAttention
    theirs = f"1 vLLM the layer is {olmo.__name__}.OlmoHybridGatedDeltaNetAttention"
    assert table.endswith(f"by GDN decode and verify {theirs} GDN prefill {theirs}")


@pytest.mark.parametrize("allowed", [False, True])
def test_an_untested_vllm_keeps_its_kernels_unless_allowed(allowed, start, monkeypatch):
    extra = {"ebbtide": {"allow_untested_engine": allowed}}
    config = make_config(additional_config=extra, **FLAG)
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    layer, table = start(config)
    assert isinstance(layer, gdn_layer.EbbtideGatedDeltaNet) == allowed
    assert ("vLLM 0.99.0 is untested; install 0.35.0" in table) != allowed


def test_a_missing_private_name_is_named(start, monkeypatch):
    monkeypatch.delattr(stock.QwenGatedDeltaNetAttention, "_forward_core")
    layer, table = start(make_config(**FLAG))
    assert type(layer) is stock.QwenGatedDeltaNetAttention
    assert f"has no {stock.__name__}:QwenGatedDeltaNetAttention._forward_core" in table


def test_a_missing_hook_is_named_and_breaks_nothing(monkeypatch, log):
    monkeypatch.delattr(WorkerWrapperBase, "init_device")
    ebbtide.vllm.register()
    assert log[-1].endswith("WorkerWrapperBase.init_device")


def test_a_gpu_without_matching_code_keeps_vllms_kernels(start, monkeypatch):
    monkeypatch.setattr(delta_layer, "why_not_on", lambda *where: "no code for this GPU")
    assert "GDN decode and verify 1 vLLM no code for this GPU" in start(make_config(**FLAG))[1]


def test_another_plugins_layer_stays(start):
    class Theirs(stock.QwenGatedDeltaNetAttention):
        pass

    op_registry_oot[families.GDN.stock_class] = Theirs
    layer, table = start(make_config(**FLAG))
    assert type(layer) is Theirs
    assert "the layer is test_selection.Theirs" in table


def test_the_installed_vllm_has_every_name_we_rely_on():
    assert contract.VLLM.why_untested() is None
    assert not any(map(contract.VLLM.why_missing, contract.ALL_NAMES))
