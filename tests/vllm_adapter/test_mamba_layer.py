"""Our Mamba-2 layer against transformers' own, with vLLM's state for each draft."""

import pytest
import torch
from engine_configs import NEMOTRON, make_config, make_mamba, mtp
from releases import since_0_36
from toy_engine import DECODE, DEVICE, ON_CPU, Row, ToyEngine, forking
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba import mamba_mixer2, mamba_utils

from ebbtide import commit_log, selective_state_update
from ebbtide.engines.vllm.layers import mamba as mamba_layer
from ebbtide.engines.vllm.layers.served import LayerLog

pytestmark = pytest.mark.usefixtures("single_rank", "mamba_kernels", "any_prefill")
SIZES = {"mamba_num_heads": 6, "mamba_head_dim": 16, "ssm_state_size": 32, "chunk_size": 32}

# Batches, as in DECODE.
VERIFY = [
    ([Row(0, 20), Row(1, 3), Row(2, 5)], 0),
    ([Row(0, 4, accepts=3), Row(1, 4, accepts=1)], 2),
    ([Row(0, 2, accepts=2), Row(1, 4, accepts=4), Row(2, 1), Row(3, 70)], 0),
    ([Row(1, 4, accepts=2), Row(0, 4, accepts=4), Row(4, 2), Row(5, 9)], 0),
    ([Row(0, 1, accepts=1), *(Row(n, 4, accepts=4) for n in range(1, 6))], 1),
]


@pytest.fixture
def stepped(monkeypatch):
    """The number of tokens in each call of our op."""
    calls, op = [], mamba_layer.selective_state_update
    monkeypatch.setattr(
        mamba_layer,
        "selective_state_update",
        lambda state, x, *a, **k: (calls.append(len(x)), op(state, x, *a, **k)),
    )
    return calls


@pytest.fixture
def launched(monkeypatch):
    """The tokens of the steps and of the prompts, in each call of our op for a batch."""
    calls, op = [], mamba_layer.mamba_batch

    def count(out, projected, pools, weights, steps, prompts, *log):
        calls.append((0 if steps.slots is None else steps.tokens, prompts.tokens))
        op(out, projected, pools, weights, steps, prompts, *log)

    monkeypatch.setattr(mamba_layer, "mamba_batch", count)
    return calls


def build(drafts=0, groups=None, prefill=True):
    """An engine around our layer, and transformers' layer with the same weights."""
    config = make_config(
        NEMOTRON,
        attention_backend="ebbtide",
        dtype="float32" if ON_CPU else "bfloat16",
        hf_overrides=SIZES,
        additional_config={"ebbtide": {"mamba_prefill": prefill}},
        enable_prefix_caching=False,
        speculative_config=mtp(drafts) if drafts else None,
    )
    torch.manual_seed(0)
    model = NemotronHMamba2Mixer(config.model_config.hf_text_config, 0).eval()
    torch.nn.init.uniform_(model.A_log, -5, -3)  # a long memory
    torch.nn.init.uniform_(model.D, -1, 1)
    torch.nn.init.uniform_(model.dt_bias, -1, 1)
    weights = model.bfloat16().float().state_dict()
    weights["A"] = -weights.pop("A_log").exp()

    with DEVICE:
        layer = make_mamba(mamba_layer.EbbtideMambaMixer2, config)
    if groups:
        sizes = [model.intermediate_size] * 2 + [model.n_groups * model.ssm_state_size] * 2
        parts = weights.pop("in_proj.weight").split([*sizes, model.num_heads])
        rows = dict(zip(("z", "x", "B", "C", "dt"), parts, strict=True))
        weights |= {f"{'_'.join(x)}_proj.weight": torch.cat([rows[n] for n in x]) for x in groups}
    layer.load_state_dict(weights)
    for linear in (module for name, module in layer.named_children() if name.endswith("_proj")):
        linear.quant_method.process_weights_after_loading(linear)
    assert layer.fallback_reasons.step is None
    return ToyEngine(config, layer), model


def assert_matches(engine, model):
    assert engine.worst_error(model) < (1e-4 if ON_CPU else 0.04)  # fp32; bf16 throughout


@pytest.mark.parametrize("prefill", [True, False], ids=["our prefill", "vLLM's prefill"])
@pytest.mark.parametrize("layout", ["SD", "DS"])
@pytest.mark.parametrize(
    ("drafts", "batches", "step_tokens", "prompt_tokens"),
    [(0, DECODE, [4, 2, 1, 8], [24, 79, 1]), (3, VERIFY, [16, 7, 8, 25], [28, 70, 11])],
    ids=["decode", "verify"],
)
def test_outputs_match_transformers(
    layout, drafts, batches, step_tokens, prompt_tokens, prefill, stepped, launched, monkeypatch
):
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: layout)
    engine, model = build(drafts, prefill=prefill)
    for rows, padding in batches:
        engine.run(rows, padding)
    assert stepped == step_tokens
    assert launched == [(0, tokens) for tokens in prompt_tokens if prefill]
    assert_matches(engine, model)


@pytest.mark.parametrize("drafts", [0, 3])
def test_requests_go_on_from_checkpoints(drafts):
    engine, model = build(drafts)
    for rows, padding in forking(drafts):
        engine.run(sorted(rows, key=lambda row: row.tokens), padding)
    assert_matches(engine, model)


def test_our_prefill_serves_beside_vllms_decode(launched, triton_conv_update, monkeypatch):
    engine, model = build()
    engine.layer.follow_decision("a connector")
    decoded = []

    def update(state, x, dt, A, B, C, D, dt_bias, is_blackwell, **options):
        decoded.append(len(x))
        selective_state_update(state, x, dt, A, B, C, D, dt_bias=dt_bias, pad_slot_id=0, **options)

    monkeypatch.setattr(mamba_mixer2, "selective_state_update", update)
    monkeypatch.setattr(mamba_mixer2, "causal_conv1d_update", triton_conv_update)
    for rows, padding in DECODE:
        engine.run(rows, padding)
    assert (decoded, launched) == ([4, 2, 1, 8], [(0, 24), (0, 79), (0, 1)])
    assert_matches(engine, model)


@pytest.mark.parametrize("has_one_slot", [False, True])
@pytest.mark.parametrize("prefill", [True, False])
def test_only_vllms_prefill_gets_its_schedules(prefill, has_one_slot):
    first, _ = build(prefill=prefill)
    first.layer.has_one_slot = has_one_slot
    batch = ToyEngine(first.config, first.layer).metadata([Row(0, 20)])
    schedules = batch.nums_dict, batch.cu_chunk_seqlen_p, batch.seq_idx_p
    assert [schedule is None for schedule in schedules] == [prefill] * 3


@since_0_36
@pytest.mark.parametrize(
    "groups", [[("z",), ("x", "B", "C", "dt")], [("z", "x"), ("B", "C"), ("dt",)]], ids=len
)
@pytest.mark.parametrize("is_deferred", [False, True])
def test_mixed_quantisation_projects_z_apart(groups, is_deferred, launched, monkeypatch):
    """vLLM gives each weight format its own projection, and then the layer's core gets no z."""
    monkeypatch.setattr(mamba_mixer2, "_in_proj_groups", lambda *_: groups)
    engine, model = build(groups=groups)
    engine.run([Row(0, 20), Row(1, 3)])
    if is_deferred:
        rows = torch.arange(2, dtype=torch.int32, device=DEVICE)
        log = engine.layer.allocate_log(1, 2, 16, DEVICE)
        engine.layer.log = LayerLog(log, 0, rows, rows.new_zeros(2 * engine.layer.heads.key_heads))
    for _ in range(3):
        engine.run([Row(0, 1), Row(1, 1), Row(2, 5)])
        if is_deferred:
            commit_log(log, log_rows=rows, num_accepted=torch.ones_like(rows))
    assert launched[1:] == [(2 if is_deferred else 0, 5)] * 3
    assert engine.worst_error(model) < (2e-3 if ON_CPU else 0.04)  # the log's fp16; all bf16


@pytest.mark.parametrize("prefill", [True, False])
def test_a_profile_run_compiles_vllms_scan_only_if_it_serves(prefill, stepped, launched):
    engine, _ = build(prefill=prefill)
    warmed = []
    engine.layer._warmup_ssd_kernels = warmed.append
    engine.profile(5)
    assert (len(warmed), stepped, launched) == (0 if prefill else 1, [], [])


def test_the_forward_traces_as_one_graph_for_any_token_count():
    engine, graphs = build()[0], []
    torch.compiler.reset()
    forward = torch.compile(
        engine.layer,
        backend=lambda graph, inputs: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    with torch.no_grad(), set_forward_context(None, engine.config):
        for tokens in (300, 7):
            forward(torch.randn(tokens, 128, device=DEVICE).to(engine.config.model_config.dtype))
    (graph,) = graphs
    assert "mamba_mixer2" in graph.code


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"ssm_state_size": 512}, "state size 512"),
        ({"num_heads": 2, "head_dim": 3, "intermediate_size": 6}, "isn't aligned to 16 bytes"),
    ],
)
def test_what_we_lack_runs_vllms_own_kernels(options, reason, stepped, monkeypatch):
    config, calls = make_config(NEMOTRON, enable_prefix_caching=False), []
    layer = make_mamba(mamba_layer.EbbtideMambaMixer2, config, **options)
    assert reason in layer.fallback_reasons.step
    monkeypatch.setattr(mamba_mixer2.MambaMixer2, "conv_ssm_forward", lambda *a: calls.append(a))
    engine = ToyEngine(config, layer)
    engine.histories[0].inputs.append(None)
    with set_forward_context({layer.prefix: engine.metadata([Row(0, 1)])}, config):
        layer.conv_ssm_forward("projections", "output")
    assert (calls, stepped) == ([(layer, "projections", "output")], [])
