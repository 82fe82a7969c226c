"""Which of vLLM's attention layers we serve, and what they pass to the op."""

from types import SimpleNamespace

import pytest
import torch
from engine_configs import make_config
from vllm.config import AttentionConfig, set_current_vllm_config
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl

from ebbtide.checks import attention_oracle as oracle
from ebbtide.checks.attention_cases import FLOAT8, AttentionCase
from ebbtide.engines.vllm import startup
from ebbtide.engines.vllm.attention import backend
from ebbtide.engines.vllm.attention import choice as attention_choice
from ebbtide.engines.vllm.layers.families import choose_layers

CASE = AttentionCase(((1, 70), (4, 33), (20, 50)))
ALL_OURS = {"short_prefill_attention": True}


@pytest.fixture
def build(as_on_a_gpu, single_rank, monkeypatch):
    """Builds a layer as on Hopper, and gives it with its row of the start-up table."""
    for feature in ("kv_cache_dtype", "quant_query_input", "sinks"):
        name = f"flash_attn_supports_{feature}"
        monkeypatch.setattr(flash_attn, name, lambda *_, **__: True, raising=False)
    monkeypatch.setattr(attention_choice, "gpu_limit", lambda: None)

    def run(
        settings=(),
        flag=None,
        cache="fp8",
        heads=8,
        head_size=128,
        beside=3,
        model=(),
        **options,
    ):
        monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: beside)
        flag = {"attention_backend": "ebbtide"} if flag is None else flag
        config = make_config(additional_config={"ebbtide": dict(settings)}, **flag)
        config.cache_config.cache_dtype = cache
        for name, value in dict(model).items():
            monkeypatch.setattr(type(config.model_config), name, value)
        as_on_a_gpu(choose_layers, config)
        options = {"num_kv_heads": 2, "attn_backend": FlashAttentionBackend} | options

        def construct():
            with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
                return Attention(heads, head_size, 0.1, cache_config=config.cache_config, **options)

        layer = as_on_a_gpu(construct)
        layer.config = config
        return layer, next(iter(as_on_a_gpu(startup.parts, config)), None)

    return run


def metadata(a, **changes):
    fields = {"block_table": a["block_table"], "seq_lens": a["seq_lens"], "causal": True}
    fields |= {"query_start_loc": a["cu_seqlens"], "max_query_len": a["max_query_len"]}
    fields |= {"max_seq_len": int(a["seq_lens"].max())}
    return SimpleNamespace(**fields | changes)


@pytest.fixture(autouse=True)
def _in_a_forward_pass():
    with override_forward_context(ForwardContext({}, {}, {})):
        yield


def forward(layer, a, batch):
    cache = torch.cat([a[name].view(torch.uint8) for name in ("k_cache", "v_cache")], -1)
    layer.impl.forward(layer, a["q"], None, None, cache.transpose(1, 2), batch, a["out"])


def test_a_layer_with_the_fp8_cache_is_ours(build):
    layer, part = build()
    assert (part.name, part.served_by) == ("attention", "ebbtide")
    assert type(layer.impl) is layer.get_attn_backend().get_impl_cls() is not FlashAttentionImpl
    assert layer.query_quant is None
    assert not layer.get_attn_backend().supports_batch_invariance()


def test_without_the_flag_a_later_engine_keeps_its_layers(build):
    build()
    layer, part = build(flag={})
    assert (type(layer.impl), part) == (FlashAttentionImpl, None)
    assert layer.query_quant is not None


load_general_plugins()
NAMED = AttentionConfig(backend="FLASH_ATTN", backend_per_kind={"mamba": "ebbtide"})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cache": "auto"}, "needs --kv-cache-dtype fp8"),
        ({"settings": {"fp8_attention": False}}, "switched off by fp8_attention"),
        ({"head_size": 96}, "the head size isn't"),
        ({"head_size_v": 64}, "the head size isn't"),
        ({"alibi_slopes": [0.5] * 8}, "ALiBi"),
        ({"model": {"is_mm_prefix_lm": True}}, "mask of its own"),
        ({"model": {"rswa_window": 128}}, "mask of its own"),
        ({"beside": 2}, "chose FlashAttention-2"),
        ({"beside": 4, "per_layer_sliding_window": 1023}, "a window of under 1,024 keys"),
        ({"attn_type": "encoder_only"}, "isn't a decoder's"),
        ({"flag": {"attention_config": NAMED}}, "another attention backend was named"),
        ({"attn_backend": type("Theirs", (FlashAttentionBackend,), {})}, "plain FlashAttention"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_layers_stay_and_say_why(options, reason, build):
    layer, part = build(**options)
    assert type(layer.impl) is FlashAttentionImpl
    assert part.served_by == "vLLM (FLASH_ATTN)"
    assert reason in part.fallback_reason


def test_batch_invariance_stays_with_vllm(build, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    assert "VLLM_BATCH_INVARIANT" in build()[1].fallback_reason


def test_context_parallelism_stays_with_vllm(build, monkeypatch):
    path = "vllm.distributed.parallel_state.get_dcp_world_size_and_rank"
    monkeypatch.setattr(path, lambda *_: (2, 0))
    assert "context parallelism" in build()[1].fallback_reason


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FLOAT8], ids=str)
def test_the_layers_options_reach_the_op(dtype, causal, build):
    sinks = torch.linspace(-1, 4, 8)
    layer, _ = build(per_layer_sliding_window=9, logits_soft_cap=2.0, sinks=sinks)
    layer._q_scale, layer._k_scale, layer._v_scale = map(torch.tensor, (3.0, [0.5, 2.0], 0.25))
    a = CASE.draw("cpu")
    a["q"] = a["q"].to(dtype)
    forward(layer, a, metadata(a, causal=causal))

    a |= {"scale": 0.1, "window": 9, "softcap": 2.0, "sinks": sinks, "causal": causal}
    a |= {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
    a["q_scale"] = layer._q_scale if dtype == FLOAT8 else None
    assert oracle.error_in_tolerances(a, oracle.expected(a)[0]) <= 1


def test_the_layers_of_one_pass_share_a_plan(build, monkeypatch):
    layers, a, plans = [build()[0] for _ in range(2)], CASE.draw("cpu"), []
    monkeypatch.setattr(backend, "paged_attention", lambda *_, plan, **__: plans.append(plan))
    batch = metadata(a)
    for _ in range(2):
        with override_forward_context(ForwardContext({}, {}, {})):
            for layer in layers:
                forward(layer, a, batch)
    assert [plans.index(plan) for plan in plans] == [0, 0, 2, 2]


@pytest.mark.parametrize("profiling", [False, True])
def test_flash_attention_gets_the_rest_with_quantised_queries(profiling, build, monkeypatch):
    layer, _ = build()
    layer._q_scale = torch.tensor(0.5)
    quantiser, queries = layer.impl.query_quant, []
    monkeypatch.setattr(quantiser, "forward_cuda", quantiser.forward_native)
    monkeypatch.setattr(FlashAttentionImpl, "forward", lambda *args: queries.append(args[2]))
    a = CASE.draw("cpu")
    forward(layer, a, None if profiling else metadata(a, causal=torch.ones(3).bool()))
    assert queries[0].dtype == FLOAT8
    assert torch.equal(queries[0].float(), a["q"].float() * 2)
    assert layer.impl.supports_quant_query_input  # so that it applies the scale


@pytest.mark.parametrize(
    "options",
    [
        {"beside": 3, "per_layer_sliding_window": 9},
        {"beside": 4, "head_size": 64, "sinks": torch.ones(8)},
        {"beside": 4, "heads": 32},
        {"beside": 4, "heads": 12, "head_size": 256},
        {"beside": 4, "per_layer_sliding_window": 1024},
        {"beside": 4, "per_layer_sliding_window": 9, "settings": ALL_OURS},
    ],
    ids=str,
)
def test_every_batch_is_ours(options, build, monkeypatch):
    (layer, part), lengths = build(**options), []
    assert (part.served_by, part.detail, layer.query_quant) == ("ebbtide", "", None)
    monkeypatch.setattr(
        backend, "paged_attention", lambda *_, **k: lengths.append(k["max_query_len"])
    )
    a = AttentionCase(head_size=layer.head_size).draw("cpu")
    for longest in (1, 4, 17, 8192):
        forward(layer, a, metadata(a, max_query_len=longest))
    assert lengths == [1, 4, 17, 8192]


def test_who_quantises_the_queries_is_part_of_the_compile_cache_key(build):
    keys = [
        build(beside=x, per_layer_sliding_window=9)[0].config.compile_factors() for x in (3, 3, 4)
    ]
    assert keys[0] == keys[1] != keys[2]
