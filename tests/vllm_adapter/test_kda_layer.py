"""Our KDA layer against transformers' own, over every kind of batch that vLLM builds."""

import pytest
import torch
import toy_kda
from delta_layer_cases import BATCHES, COUNTED_BATCHES, DTYPE, TOLERANCE
from engine_configs import KDA_CONFIG, KIMI, make_config, make_gdn, ngram
from toy_engine import DECODE, DEVICE, ON_CPU, VERIFY, ToyEngine, forking
from transformers import KimiLinearConfig
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn as stock

from ebbtide.engines.vllm.layers.kimi_linear import EbbtideKimiDeltaAttention

pytestmark = pytest.mark.usefixtures("single_rank")


def configure(drafts=0, dtype=DTYPE, settings=None, **kda):
    return make_config(
        KIMI,
        attention_backend="ebbtide",
        additional_config={"ebbtide": settings or {}},
        dtype=dtype,
        enable_prefix_caching=False,
        speculative_config=ngram(drafts) if drafts else None,
        hf_overrides={"linear_attn_config": KDA_CONFIG | kda},
    )


def build(**options):
    """An engine around our layer, and transformers' layer with the same weights."""
    torch.manual_seed(0)
    model = KimiLinearDeltaAttention(KimiLinearConfig.from_pretrained(KIMI), 0)
    torch.nn.init.uniform_(model.forget_gate.A_log, -2, 0)
    torch.nn.init.uniform_(model.forget_gate.dt_bias, -6, 0)
    torch.nn.init.uniform_(model.o_norm.weight, 0.5, 1.5)
    weights = model.bfloat16().float().state_dict()
    weights = {name.removeprefix("forget_gate."): weight for name, weight in weights.items()}
    parts = [weights.pop(f"{part}_proj.weight") for part in ("q", "k", "v", "b", "f_a")]
    weights |= {"in_proj_qkvgfab.weight": torch.cat(parts), "A_log": weights["A_log"].flatten()}

    config = configure(**options)
    layer = make_gdn(EbbtideKimiDeltaAttention, config).to(DEVICE)
    layer.load_state_dict(weights)
    assert layer.fallback_reasons.step is None
    return ToyEngine(config, toy_kda.ready(layer)), lambda hidden: model(hidden, None)


@COUNTED_BATCHES
def test_outputs_match_transformers(drafts, batches, steps, prompts, calls, any_prefill):
    engine, model = build(drafts=drafts)
    for rows, padding in batches:
        engine.run(rows, padding)
    assert calls == {"steps": steps, "prompts": prompts}
    assert engine.worst_error(model) < TOLERANCE[DTYPE]


@pytest.mark.parametrize("drafts", [0, 3])
def test_requests_resume_from_checkpoints(drafts, calls, any_prefill):
    engine, model = build(drafts=drafts)
    for rows, padding in forking(drafts):
        engine.run(rows, padding)
    assert calls["prompts"] == [20, 75, 9]
    assert engine.worst_error(model) < TOLERANCE[DTYPE]


@BATCHES
def test_the_chunked_kernel_takes_the_layers_tensors(drafts, batches, only_chunks):
    engine, model = build(drafts=drafts, dtype="bfloat16")
    assert engine.layer.fallback_reasons.prefill is None
    for rows, padding in batches:
        engine.run(rows, padding)
    assert engine.worst_error(model) < TOLERANCE["bfloat16"]


def test_a_bounded_gate(calls, any_prefill):
    """transformers' layer has none, so the reference is the formula."""
    config = configure(drafts=3, dtype="float32", gate_lower_bound=-0.5)
    engine = ToyEngine(config, toy_kda.make_layer(config, "layers.0.kda"))
    for rows, padding in VERIFY:
        engine.run(rows, padding)

    def formula(hidden):
        return toy_kda.exact_outputs(engine.layer, hidden[0].to(DEVICE))[None].cpu()

    assert engine.worst_error(formula) < TOLERANCE["float32"]


@BATCHES
def test_prefill_can_be_left_to_vllm(drafts, batches, calls, triton_conv, monkeypatch):
    engine, model = build(drafts=drafts, settings={"kda_prefill": False})
    if ON_CPU:
        kernels = "vllm.models.kimi_k3.nvidia.ops.third_party.kda"
        monkeypatch.setattr(f"{kernels}.chunk_kda_with_fused_gate", toy_kda.chunks_on_cpu)
        monkeypatch.setattr(stock, "gather_initial_states", toy_kda.gather_on_cpu)
        monkeypatch.setattr(stock, "scatter_states", toy_kda.scatter_on_cpu)
        monkeypatch.setattr(stock, "causal_conv1d_fn", triton_conv)
    for rows, padding in batches:
        engine.run(rows, padding)
    assert calls["steps"]
    assert not calls["prompts"]
    assert engine.worst_error(model) < TOLERANCE[DTYPE]


def test_a_profile_run_has_no_metadata(calls, any_prefill):
    engine, _ = build()
    assert not engine.profile(5).any()
    assert not any(calls.values())


def test_the_layer_breaks_a_piecewise_graph(calls, any_prefill, graph_breaks):
    """Otherwise the graph would replay the batch that it was captured with."""
    engine, _ = build()
    assert len(graph_breaks(engine, *DECODE[0])) == 1
    assert not any(calls.values())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"head_dim": 48}, "head sizes 48 and 48"),
        ({"short_conv_kernel_size": 5}, "conv width 5"),
        ({"drafts": 16}, "16 draft tokens"),
    ],
)
def test_what_we_lack_runs_vllms_own_forward(options, reason, monkeypatch):
    layer, seen = make_gdn(EbbtideKimiDeltaAttention, configure(**options)), []
    assert reason in layer.fallback_reasons.step
    monkeypatch.setattr(stock.KimiGatedDeltaNetAttention, "_forward", lambda *a: seen.append(a))
    layer._forward(mixed_qkv=1, g1=2, g2=3, beta=4, core_attn_out=5)
    assert seen == [(layer, 1, 2, 3, 4, 5)]
