"""Which layers a worker builds, and what its table says of them."""

from types import SimpleNamespace

import pytest
import torch
from engine_configs import (
    FLAG,
    KDA_CONFIG,
    KIMI,
    QWEN,
    UNKNOWN_CONNECTOR,
    make_config,
    make_gdn,
    mtp,
)
from releases import since_0_36
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ebbtide.engines.common import rules, self_check
from ebbtide.engines.vllm import startup
from ebbtide.engines.vllm.layers import gdn as gdn_layer
from ebbtide.engines.vllm.layers import kimi_linear
from ebbtide.engines.vllm.selection import is_selected
from ebbtide.engines.vllm.state_log import deferral
from ebbtide.engines.vllm.state_log.plan import LogPlan


@pytest.fixture
def start(as_on_a_gpu, single_rank, log):
    """Takes a worker through start-up with one layer; gives the layer and what was logged."""

    def run(config, layer_class=stock.QwenGatedDeltaNetAttention):
        worker = WorkerWrapperBase()
        worker.vllm_config, worker._worker_extension_cls = config, None
        runner = SimpleNamespace(model_state=object.__new__(MambaHybridModelState))
        runner.is_last_pp_rank = True
        worker.worker = SimpleNamespace(init_device=list, model_runner=runner)
        as_on_a_gpu(worker.init_device)
        layer = make_gdn(layer_class, config)
        if is_selected(config):
            report = as_on_a_gpu(deferral.row_bytes_or_reason, worker)
            decision = report if isinstance(report, str) else LogPlan(8, 16, 2**20)
            as_on_a_gpu(startup.finish, worker, decision)
        return layer, " ".join(" ".join(log).split())

    return run


def test_selected_then_not(start, log):
    layer, table = start(make_config(**FLAG))
    assert type(layer) is gdn_layer.EbbtideGatedDeltaNet
    assert "GDN decode and verify 1 ebbtide deferred state writes 1 ebbtide" in table
    on_hopper = not rules.hopper_limit()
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
def test_prefill_and_split_states_need_hopper(label, model, layer_class, start, monkeypatch):
    gpu = SimpleNamespace(is_available=lambda: True, current_device=lambda: 0)
    types = {"bfloat16": torch.bfloat16, "float32": torch.float32}
    monkeypatch.setattr(rules, "torch", SimpleNamespace(cuda=gpu, **types))
    monkeypatch.setattr(rules, "has_warpgroup_mma", lambda gpu: False)
    _, table = start(make_config(model, **FLAG), layer_class)
    assert f"{label} decode and verify 1 ebbtide" in table
    assert f"{label} prefill 1 vLLM needs a Hopper GPU" in table
    assert "states not split: needs a Hopper GPU" in table


def test_kda_selected_then_not(start, any_prefill):
    layer, table = start(make_config(KIMI, **FLAG), KimiGatedDeltaNetAttention)
    assert type(layer) is kimi_linear.EbbtideKimiDeltaAttention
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


K3 = {"linear_attn_config": KDA_CONFIG | {"use_full_rank_gate": True, "gate_lower_bound": -5.0}}


@pytest.mark.parametrize(
    ("extra", "row"),
    [
        ({}, "1 ebbtide deferred"),
        ({"kda_decode_backend": "triton"}, "1 ebbtide replaces --kda-decode-backend triton"),
        ({"decode_backend": "latency_specialized"}, "1 vLLM specialized decode needs"),
        ({"kda_prefill_backend": "flashinfer"}, "1 vLLM --kda-prefill-backend flashinfer plans"),
    ],
)
def test_kimi_k3s_row(extra, row, start, monkeypatch):
    from vllm.models.kimi_k3.nvidia import kda

    monkeypatch.setattr(kda, "resolve_kda_prefill_backend", lambda *_: "triton")  # on any GPU
    config = make_config(KIMI, hf_overrides=K3, additional_config=extra, **FLAG)
    assert f"KDA decode and verify {row}" in start(config, kda.KimiK3DeltaAttention)[1]


def test_a_subclass_is_listed_as_vllms(start):
    class Theirs(stock.QwenGatedDeltaNetAttention):
        pass

    layer, table = start(make_config(**FLAG), Theirs)
    assert type(layer) is Theirs
    assert "GDN decode and verify 1 vLLM the layer is test_startup.Theirs" in table


def test_a_gpu_without_matching_code_keeps_vllms_kernels(start, monkeypatch):
    monkeypatch.setattr(self_check, "fallback_reason", lambda *where: "no code for this GPU")
    assert "GDN decode and verify 1 vLLM no code for this GPU" in start(make_config(**FLAG))[1]


def test_another_plugins_layer_stays(start):
    class Theirs(stock.QwenGatedDeltaNetAttention):
        pass

    op_registry_oot[stock.QwenGatedDeltaNetAttention.__name__] = Theirs
    layer, table = start(make_config(**FLAG))
    assert type(layer) is Theirs
    assert "the layer is test_startup.Theirs" in table


@pytest.mark.parametrize(
    ("settings", "has_connector", "level"),
    [
        ({}, False, "INFO"),
        ({"gdn_prefill": False}, False, "INFO"),
        ({"deferred_state": False}, False, "INFO"),
        ({"deferred_state": False}, True, "INFO"),
        ({}, True, "WARNING"),
        ({"gdn_decode": False}, False, "WARNING"),  # nothing at all is ours
    ],
)
def test_the_table_warns_of_a_gain_that_is_lost(settings, has_connector, level, start, log):
    config = make_config(additional_config={"ebbtide": settings}, **FLAG)
    config.kv_transfer_config = UNKNOWN_CONNECTOR if has_connector else None
    start(config)
    assert log.level == level


def test_the_table_names_the_kernel_that_was_replaced(start, monkeypatch):
    monkeypatch.setenv("VLLM_GDN_DECODE_KERNEL", "triton")
    _, table = start(make_config(**FLAG))
    assert "verify 1 ebbtide replaces VLLM_GDN_DECODE_KERNEL=triton" in table


@since_0_36
def test_batch_invariance_keeps_vllms_layer(start, monkeypatch, log):
    config = make_config(**FLAG)
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    layer, table = start(config)
    assert type(layer) is stock.QwenGatedDeltaNetAttention
    assert table.count("VLLM_BATCH_INVARIANT is set") == 3
    assert log.level == "WARNING"


@pytest.mark.parametrize("cause", ["a failed self-check", "another plugin"])
def test_a_graph_of_vllms_layer_is_never_loaded_for_ours(cause, start, monkeypatch):
    """The starts have equal configs, and without draft blocks vLLM's op keeps rejected drafts."""

    def cache_key():
        config = make_config(speculative_config=mtp(), **FLAG)
        start(config)
        return aot_compile_hash_factors(config)

    ours = cache_key()
    assert cache_key() == ours
    if cause == "another plugin":
        theirs = type("Theirs", (stock.QwenGatedDeltaNetAttention,), {})
        op_registry_oot[stock.QwenGatedDeltaNetAttention.__name__] = theirs
    else:
        monkeypatch.setattr(self_check, "fallback_reason", lambda *where: "the check failed")
    assert cache_key() != ours
