"""Our layer against transformers' own, over every kind of batch that vLLM builds."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch
from delta_layer_cases import BATCHES, COUNTED_BATCHES, DTYPE, TOLERANCE
from engine_configs import make_config, make_gdn, mtp
from toy_engine import DEVICE, ON_CPU, VERIFY, Row, ToyEngine, forking
from toy_gdn import prefill_on_cpu
from transformers import Qwen3NextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock
from vllm.v1.attention.backends.gdn_attn import GDNFlashInferCheckpointPlan

from ebbtide.engines.vllm.layers import delta_batch
from ebbtide.engines.vllm.layers import gdn as gdn_layer

pytestmark = pytest.mark.usefixtures("single_rank")
LAYOUTS = pytest.mark.parametrize("interleaved", [False, True], ids=["qwen3_5", "qwen3_next"])


@pytest.fixture
def our_prefill(any_prefill, monkeypatch):
    monkeypatch.delattr(gdn_layer.QwenGatedDeltaNetAttention, "_forward_core")
    monkeypatch.delattr(delta_batch, "_rescheduled")


def build(interleaved=False, drafts=0, dtype=DTYPE, settings=None, **layer_options):
    """An engine around our layer, and transformers' layer with the same weights."""
    config = make_config(
        attention_backend="ebbtide",
        additional_config={"ebbtide": settings or {}},
        dtype=dtype,
        enable_prefix_caching=False,
        speculative_config=mtp(drafts) if drafts else None,
    )
    torch.manual_seed(0)
    text = config.model_config.hf_text_config
    if interleaved:
        names = [name for name in text.to_dict() if name.startswith("linear_")] + ["hidden_size"]
        model = Qwen3NextGatedDeltaNet(Qwen3NextConfig(**{n: getattr(text, n) for n in names}), 0)
    else:
        model = Qwen3_5GatedDeltaNet(text, 0)
    torch.nn.init.uniform_(model.dt_bias, -6, -3)  # a long memory
    torch.nn.init.uniform_(model.norm.weight, 0.5, 1.5)
    weights = model.bfloat16().float().state_dict()
    if not interleaved:
        for packed, parts in (("qkvz", ["qkv", "z"]), ("ba", ["b", "a"])):
            rows = [weights.pop(f"in_proj_{part}.weight") for part in parts]
            weights[f"in_proj_{packed}.weight"] = torch.cat(rows)

    options = {"gqa_interleaved_layout": interleaved, **layer_options}
    layer = make_gdn(gdn_layer.EbbtideGatedDeltaNet, config, **options).to(DEVICE)
    layer.load_state_dict(weights)
    for linear in (layer.in_proj_qkvz, layer.in_proj_ba, layer.out_proj):
        linear.quant_method.process_weights_after_loading(linear)
    assert layer.fallback_reasons.step is None
    return ToyEngine(config, layer), model


@LAYOUTS
@COUNTED_BATCHES
def test_outputs_match_transformers(
    interleaved, drafts, batches, steps, prompts, calls, our_prefill
):
    engine, model = build(interleaved, drafts)
    for rows, padding in batches:
        engine.run(rows, padding)
    assert calls == {"steps": steps, "prompts": prompts}
    assert engine.worst_error(model) < TOLERANCE[DTYPE]


@LAYOUTS
@pytest.mark.parametrize("drafts", [0, 3])
def test_requests_resume_from_checkpoints(interleaved, drafts, calls, our_prefill):
    engine, model = build(interleaved, drafts)
    for rows, padding in forking(drafts):
        engine.run(rows, padding)
    assert calls["prompts"] == [20, 75, 9]
    assert engine.worst_error(model) < TOLERANCE[DTYPE]


@LAYOUTS
def test_the_chunked_kernel_takes_the_layers_tensors(interleaved, only_chunks):
    engine, model = build(interleaved, drafts=3, dtype="bfloat16")
    assert engine.layer.fallback_reasons.prefill is None
    for rows, padding in VERIFY:
        engine.run(rows, padding)
    assert engine.worst_error(model) < TOLERANCE["bfloat16"]


@LAYOUTS
@BATCHES
def test_prefill_can_be_left_to_vllm(interleaved, drafts, batches, calls, monkeypatch):
    if ON_CPU:
        monkeypatch.setattr(gdn_layer.QwenGatedDeltaNetAttention, "_forward_core", prefill_on_cpu)
    engine, model = build(interleaved, drafts, settings={"gdn_prefill": False})
    for rows, padding in batches:
        engine.run(rows, padding)
    assert calls["steps"]
    assert not calls["prompts"]
    assert engine.worst_error(model) < TOLERANCE[DTYPE]


def test_static_fp8_goes_to_out_proj_already_quantised(calls, any_prefill, monkeypatch):
    engine, model = build(drafts=3, fused_gdn_gated_rms_norm=object())
    out_proj = engine.layer.out_proj
    out_proj._input_quant_key = gdn_layer.kFp8StaticTensorSym
    out_proj.input_scale = torch.tensor(0.05, device=DEVICE)
    project = out_proj.forward

    def dequantise_and_project(x):
        assert x.data.dtype == torch.float8_e4m3fn
        return project((x.data.float() * x.scale).to(x.orig_dtype).view(x.orig_shape))

    monkeypatch.setattr(out_proj, "forward", dequantise_and_project)
    for rows, padding in VERIFY:
        engine.run(rows, padding)
    assert engine.worst_error(model) < 2**-4 + (0 if ON_CPU else 0.04)  # plus one e4m3 rounding


@pytest.fixture
def flashinfer_exits(monkeypatch):
    """vLLM chooses FlashInfer, as on Hopper. Its warm-up would catch an Exception."""
    monkeypatch.setattr(stock, "_resolve_gdn_prefill_backend", lambda _: ("auto", "flashinfer"))
    module = SimpleNamespace(chunk_gated_delta_rule=lambda **_: sys.exit("FlashInfer's GDN"))
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", module)


@LAYOUTS
def test_flashinfer_is_neither_warmed_up_nor_called(
    interleaved, flashinfer_exits, calls, any_prefill
):
    engine, _ = build(interleaved, drafts=3)
    assert engine.layer.gdn_prefill_backend == "flashinfer"
    assert not engine.profile(5).any()
    assert not any(calls.values())
    for rows, padding in forking(drafts=3):
        engine.run(rows, padding)
    assert calls["prompts"]


@LAYOUTS
def test_flashinfer_is_warmed_up_where_it_serves(interleaved, flashinfer_exits, calls):
    engine, _ = build(interleaved, settings={"gdn_prefill": False})
    with pytest.raises(SystemExit, match="FlashInfer's GDN"):
        engine.profile(5)


def test_a_profile_run_warms_vllms_norm_for_every_size(monkeypatch):
    engine, sizes = build(settings={"gdn_prefill": False})[0], []
    monkeypatch.setattr(engine.layer, "_forward_core", lambda *_: None)
    monkeypatch.setattr(
        gdn_layer, "fused_gdn_gated_rms_norm", lambda x, *a, **k: sizes.append(len(x))
    )
    engine.profile(600)
    assert sizes == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600]


@LAYOUTS
def test_the_forward_traces_as_one_graph_for_any_token_count(interleaved, calls, any_prefill):
    engine, graphs = build(interleaved)[0], []
    torch.compiler.reset()
    forward = torch.compile(
        engine.layer.forward_cuda,
        backend=lambda graph, inputs: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    with torch.no_grad(), set_forward_context(None, engine.config):
        for tokens in (300, 7):
            forward(torch.randn(tokens, 128, device=DEVICE).to(engine.config.model_config.dtype))
    (graph,) = graphs
    assert "qwen_gdn_attention_core_fused_norm_packed" in graph.code


def test_prefix_cache_checkpoints_follow_their_rows(calls, any_prefill):
    engine, _ = build()
    engine.run([Row(0, 2), Row(1, 2)])
    offsets = [0, 0, 64, 0]
    checkpoint = MambaPrefillCheckpointMetadata(
        torch.tensor(offsets), torch.tensor([0, 0, 9, 0]), offsets, [1, 1, 70, 9]
    )
    batch = dataclasses.replace(
        engine.metadata([Row(0, 1), Row(1, 1), Row(2, 70), Row(3, 9)]),
        checkpoint=checkpoint,
        flashinfer_checkpoint_plan=GDNFlashInferCheckpointPlan(64, 1, None, torch.arange(4), None),
    )
    prefills = delta_batch.split_batch(batch)[1].metadata
    assert prefills.non_spec_query_start_loc.tolist() == [0, 70, 79]
    assert prefills.checkpoint.checkpoint_offsets.tolist() == prefills.checkpoint.offsets == [64, 0]
    assert prefills.checkpoint.state_indices.tolist() == [9, 0]
    assert prefills.flashinfer_checkpoint_plan.rows.tolist() == [2, 3]
    assert batch.checkpoint.offsets == offsets


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"hf_overrides": {"linear_key_head_dim": 48}}, "head sizes 48 and 128"),
        ({"hf_overrides": {"linear_conv_kernel_dim": 5}}, "conv width 5"),
        ({"hf_overrides": {"hidden_act": "gelu"}}, "activation is gelu"),
        ({"speculative_config": mtp(16)}, "16 draft tokens"),
    ],
)
def test_what_we_lack_runs_vllms_own_forward(options, reason, monkeypatch):
    layer = make_gdn(gdn_layer.EbbtideGatedDeltaNet, make_config(**options))
    assert reason in layer.fallback_reasons.step
    monkeypatch.setattr(gdn_layer.QwenGatedDeltaNetAttention, "forward_cuda", lambda *a: "stock")
    assert layer.forward_cuda(None) == "stock"
