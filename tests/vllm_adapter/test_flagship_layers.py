"""Our layers in the newest hybrids, as vLLM's own model classes build and load them."""

import functools
import sys

import pytest
import torch
import toy_kda
from delta_layer_cases import BATCHES, COUNTED_BATCHES, DTYPE, TOLERANCE
from flagship_models import configure, in_transformers, load_first_layer
from toy_engine import DECODE, ON_CPU, VERIFY, ToyEngine, forking

import flagships
from ebbtide.engines.common import self_check
from ebbtide.engines.vllm.layers.families import choose_layers
from ebbtide.engines.vllm.layers.served import ServedLayer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("single_rank")]
each_model = pytest.mark.parametrize("name", ["glm", "kimi_k3", "ling", "olmo"])
each_kda_model = pytest.mark.parametrize("name", ["glm", "kimi_k3", "ling"])
STOCK_PREFILL = {"ebbtide": {"kda_prefill": False}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(name, heads):
        return getattr(flagships, name)(tmp_path_factory.mktemp(name), heads)

    return write


@pytest.fixture
def build(checkpoint, as_on_a_gpu, monkeypatch):
    """Gives an engine around a model's first layer, and that layer in transformers."""
    monkeypatch.setenv("VLLM_KIMI_K3_GEMM_AR", "0")  # which would import CuTe's DSL

    def run(name, heads=2, dtype=DTYPE, **options):
        folder = checkpoint(name, heads)
        config = configure(name, folder, dtype=dtype, **options)
        as_on_a_gpu(choose_layers, config)
        layer = load_first_layer(name, folder, config)
        return ToyEngine(config, layer), in_transformers(name, folder)

    return run


@COUNTED_BATCHES
@each_model
def test_outputs_match_transformers(
    name, drafts, batches, steps, prompts, build, calls, any_prefill
):
    engine, model = build(name, drafts=drafts)
    assert isinstance(engine.layer, ServedLayer)
    assert_runs_right(engine, model, batches)
    assert calls == {"steps": steps, "prompts": prompts}


def assert_runs_right(engine, model, batches, dtype=DTYPE):
    for rows, padding in batches:
        engine.run(rows, padding)
    assert engine.worst_error(model) < TOLERANCE[dtype]


@each_kda_model
def test_requests_resume_from_checkpoints(name, build, calls, any_prefill):
    assert_runs_right(*build(name, drafts=3), forking(3))
    assert calls["prompts"] == [20, 75, 9]


@pytest.mark.parametrize(
    ("name", "heads"), [("glm", 8), ("kimi_k3", 12), ("ling", 4), ("qwen4_exp", 2)]
)
def test_the_chunked_kernel_takes_the_tensors_of_one_rank_in_eight(name, heads, build, only_chunks):
    engine, model = build(name, heads, "bfloat16", drafts=3)
    assert engine.layer.fallback_reasons.prefill is None
    assert_runs_right(engine, model, VERIFY[:3], "bfloat16")


@pytest.fixture
def stock_prefill(triton_conv, monkeypatch):
    """Where there is no GPU, gives a layer's modules stand-ins for the kernels that need one."""
    stand_ins = {
        "causal_conv1d_fn": triton_conv,
        "gather_initial_states": toy_kda.gather_on_cpu,
        "scatter_states": toy_kda.scatter_on_cpu,
        "_cast_sigmoid": torch.sigmoid,
    }
    chunked = ("chunk_kda", "chunk_kda_with_fused_gate", "fla_chunk_gated_delta_rule")
    stand_ins |= dict.fromkeys(chunked, toy_kda.chunks_on_cpu)

    def patch(layer):
        from vllm.models.kimi_k3.nvidia.ops.third_party import kda
        from vllm.third_party.flash_linear_attention.ops.kda import kda_gate_fwd_kernel as gate

        monkeypatch.setattr(gate, "configs", gate.configs[:1])  # The interpreter can't tune.
        for module in [kda, *(sys.modules[kind.__module__] for kind in type(layer).__mro__)]:
            for name in stand_ins.keys() & vars(module).keys():
                monkeypatch.setattr(module, name, stand_ins[name])

    return patch if ON_CPU else lambda layer: None


@BATCHES
@each_model
def test_prefill_can_be_left_to_vllm(name, drafts, batches, build, calls, stock_prefill):
    """OLMo's always is."""
    engine, model = build(name, 1, drafts=drafts, additional_config=STOCK_PREFILL)
    stock_prefill(engine.layer)
    assert_runs_right(engine, model, batches[:4])
    assert calls["steps"]
    assert not calls["prompts"]


@pytest.mark.skipif(not ON_CPU, reason="integration/ compares whole engines")
@each_kda_model
def test_a_layer_that_we_decline_is_vllms(name, build, calls, stock_prefill, monkeypatch):
    monkeypatch.setattr(self_check, "fallback_reason", lambda *where: "the check failed")
    engine, model = build(name, 1)
    stock_prefill(engine.layer)
    assert (engine.layer.get_attn_backend().get_name() == "KIMI_K3_KDA") == (name == "kimi_k3")
    assert_runs_right(engine, model, DECODE[:1])
    assert not any(calls.values())


@each_kda_model
def test_the_layer_breaks_a_piecewise_graph(name, build, calls, any_prefill, graph_breaks):
    engine, _ = build(name)
    assert not engine.profile(5).any()
    assert len(graph_breaks(engine, *DECODE[0])) == 1
    assert not any(calls.values())


def test_olmos_op_reaches_our_kernels(build, calls, any_prefill):
    engine, model = build("olmo")
    engine.layer.forward_cuda = engine.layer.forward  # which the toy engine would call directly
    assert_runs_right(engine, model, DECODE)
    assert calls["steps"]


def test_lings_conv_weights_are_joined_without_a_copy_until_they_move(build, any_prefill):
    engine, model = build("ling")
    layer = engine.layer
    assert layer._conv_weight().data_ptr() == layer.q_conv1d.weight.data_ptr()
    layer.k_conv1d.weight.data = -layer.k_conv1d.weight.data
    model.conv1d.weight.data.chunk(3)[1].neg_()
    assert_runs_right(engine, model, DECODE)


def test_ling_with_a_projection_for_beta_and_an_unbounded_gate(build, any_prefill, monkeypatch):
    """Its FP8 checkpoints keep beta's projection apart."""
    from vllm.model_executor.models import bailing_moe_v3

    monkeypatch.setattr(bailing_moe_v3, "_is_fp8_module_excluded", lambda *_: True)
    engine, model = build("ling", hf_overrides=flagships.LING_OVERRIDES | {"kda_safe_gate": False})
    model.forget_gate.safe_gate = False
    assert engine.layer.separate_b_proj
    assert_runs_right(engine, model, DECODE)


def test_lings_layer_compiles_to_one_graph_that_vllm_can_split(build, calls, any_prefill):
    from vllm.compilation.backends import split_graph

    (engine, model), traced = build("ling"), []

    def split(graph, inputs):
        traced.append(split_graph(graph, ["vllm::bailing_v3_kda_attention"]))
        return traced[-1][0]

    layer = engine.layer
    layer.forward = torch.compile(layer.forward, backend=split, fullgraph=True, dynamic=True)
    assert_runs_right(engine, model, DECODE)
    ((_, pieces),) = traced
    assert [piece.is_splitting_graph for piece in pieces] == [False, True, False]
