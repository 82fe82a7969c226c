"""The peers' calls: vLLM's Triton kernels in the interpreter, and the others' arguments."""

import inspect
import mmap
import sys
from functools import partial
from importlib import import_module, metadata, util
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from bench_fakes import GDN_SIZES, MAMBA_SIZES, TinyKda, TinyMamba, cpu, measure, shrunk

from ebbtide import fused_delta_step, prefill_delta_rule
from ebbtide.bench import runner, steps, timing
from ebbtide.bench.layers import PEER_ERROR
from ebbtide.bench.peers import mamba as mamba_peers
from ebbtide.bench.suite import Mismatch
from ebbtide.bench.suites import attention, deferred, kda, mamba, mamba_deferred, olmo, prefill

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_layers")]
# Triton's interpreter has no bf16 arithmetic.
SHAPES = {
    deferred: shrunk(deferred.Shape, **GDN_SIZES, dtype=torch.float16),
    mamba_deferred: shrunk(mamba_deferred.Shape, **MAMBA_SIZES, dtype=torch.float16),
}
FEW_FP16_STEPS = {"dtype": torch.float16, "log_capacity": 2}
SMALL_FP16_HEADS = {"dtype": torch.float16, "key_dim": 16, "value_dim": 16}


@pytest.fixture
def one_layer(two_layers, monkeypatch):
    for name in ("GROUP_LAYERS", "MODEL_LAYERS"):
        monkeypatch.setattr(steps, name, 1)


def peer(module, name, tokens):
    is_lacking = name == "ReplaySSM" and (module is mamba_deferred or tokens > 1)
    if is_lacking and metadata.version("vllm").startswith("0.35"):
        pytest.skip("needs vLLM 0.36")
    return next(contender for contender in module.CONTENDERS if contender.name == name)


@pytest.mark.parametrize(("tokens", "batch"), [(1, 2), (4, 1), (4, 2)])
@pytest.mark.parametrize("name", ["vLLM", "ReplaySSM"])
@pytest.mark.parametrize("module", SHAPES, ids=["GDN", "Mamba-2"])
def test_vllms_layers_follow_the_oracle(module, name, tokens, batch, interpreted_vllm):
    contender = peer(module, name, tokens)
    shape = SHAPES[module]
    if name == "vLLM":  # It writes at every step, so the few steps that fill a short log do.
        shape = shrunk(shape, log_capacity=4)
    trial = module.SUITE.trial(shape(tokens, batch), "cpu")
    assert trial.check(contender) < PEER_ERROR / 8  # fp16 is that much finer than bf16.
    before, after = (x.layers[0] for x in (contender.build(trial.work), trial.stacks[contender]))
    assert (after["state"] != before["state"])[after["slots"]].flatten(1).any(1).all()


@pytest.mark.parametrize("module", SHAPES, ids=["GDN", "Mamba-2"])
def test_the_check_notices_rings_that_are_not_committed(module, interpreted_vllm):
    real = peer(module, "ReplaySSM", 4)
    uncommitted = real._replace(build=lambda work: real.build(work)._replace(commit=None))
    with pytest.raises(Mismatch):
        module.SUITE.trial(SHAPES[module](4, 1), "cpu").check(uncommitted)


@pytest.mark.parametrize(("tokens", "entries"), [(1, 16), (4, 20)])
def test_replayssm_keeps_its_rings_in_aligned_pages(tokens, entries, interpreted_vllm):
    work = steps.Workload(SHAPES[deferred](tokens, 3).case, "cpu")
    layer = peer(deferred, "ReplaySSM", tokens).build(work).layers[0]
    assert [x.shape for x in layer["rings"]] == [
        (4, 2, entries, 32),
        (4, 1, entries, 32),
        (4, 2, entries),
    ]
    assert layer["state"].stride(0) % 16 == 0  # Triton vectorises its loads only then.
    pools = {name: layer[name][1:].clone() for name in ("state", "conv_state")}
    assert all(pool.count_nonzero() == pool.numel() for pool in pools.values())
    for ring in layer["rings"]:
        assert not ring.any()
        ring.fill_(1)
    assert all(torch.equal(layer[name][1:], pool) for name, pool in pools.items())


def error_over_a_few_steps(module, shape, label):
    trial = module.SUITE.trial(shape, "cpu")
    return trial.check(next(x for x in module.SUITE.contenders(shape) if x.label == label))


@pytest.mark.parametrize(
    ("label", "tokens"),
    [*product(["GLM, Triton", "Kimi-K3, Triton"], [1, 4]), ("RecoverSSM", 4)],
)
def test_vllms_kda_layers_follow_the_oracle(label, tokens, interpreted_vllm, one_layer):
    shape = shrunk(kda.Shape, key_dim=8, value_dim=8, **FEW_FP16_STEPS)(tokens, 2, heads=2)
    assert error_over_a_few_steps(kda, shape, label) < PEER_ERROR / 8


def test_vllms_olmo_decode_follows_the_oracle(interpreted_vllm, one_layer):
    shape = shrunk(olmo.Shape, key_dim=12, value_dim=24, **FEW_FP16_STEPS)(1, 2, heads=2)
    assert error_over_a_few_steps(olmo, shape, "vLLM") < PEER_ERROR / 8


def schema_in(library, name):
    """The schema of an op in one of vLLM's libraries, which can't be loaded without CUDA."""
    file = Path(util.find_spec("vllm").origin).with_name(f"{library}.abi3.so")
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(f"{name}(Tensor ".encode())
        return torch._C.parse_schema(data[start : data.find(b"\0", start)].decode())


def op_with_schema(library, name, run):
    """Gives `run` the op's arguments as attributes, under their names in the schema."""
    names = [argument.name for argument in schema_in(library, name).arguments]

    def op(*values, **keywords):
        assert set(keywords) <= set(names[len(values) :])
        run(SimpleNamespace(**dict(zip(names, values, strict=False)), **keywords))

    return op


def step_with_packed_weights(x, weight, g, beta, state, **others):
    """Our op, on q | k | v and on conv weights that are `[3, taps, channels]`."""
    q, k, v = x.unflatten(1, (3, *state.shape[1:3])).unbind(1)
    weight, others["dt_bias"] = weight.mT.flatten(0, 1), others["dt_bias"].view(q.shape[1:])
    others |= {name: others[name].view_as(v) for name in ("z", "out")}
    fused_delta_step(
        q, k, v, g.view_as(q), beta, state, conv_weight=weight, gate="sigmoid", **others
    )


@pytest.mark.parametrize("batch", [1, 2])
def test_kimis_fused_decode_gets_what_its_binding_demands(batch, one_layer, monkeypatch):
    def decode(a):
        for x in (a.x, a.conv_state, a.raw_g, a.raw_beta, a.output_gate, a.out):
            assert x.dtype == torch.bfloat16
        for x in (a.weight, a.A_log, a.dt_bias, a.norm_weight, a.state[0]):
            assert (x.dtype, x.is_contiguous()) == (torch.float32, True)
        assert all(x.is_contiguous() for x in (a.raw_g, a.out, a.state_indices, a.output_gate[0]))
        assert a.raw_g.shape == a.out.shape == (*a.raw_beta.shape, 32) == (1, batch, 12, 32)
        assert (a.conv_state.shape[2], *a.conv_state.stride()[1:]) == (3, 1, a.x.shape[1])
        assert (a.state_indices.dtype, a.raw_beta.stride(2), a.bias) == (torch.int32, 1, None)
        same = ("conv_state", "A_log", "dt_bias", "lower_bound", "norm_weight", "norm_eps")
        step_with_packed_weights(
            *(a.x, a.weight, a.raw_g, a.raw_beta[0], a.state),
            **{name: getattr(a, name) for name in same},
            **{"slots": a.state_indices, "z": a.output_gate, "out": a.out},
        )

    op = op_with_schema("_C_stable_libtorch", "fused_kda_decode", decode)
    monkeypatch.setattr(torch.ops._C, "fused_kda_decode", op, raising=False)
    shape = shrunk(TinyKda, log_capacity=2)(1, batch, heads=12)
    assert error_over_a_few_steps(kda, shape, "Kimi-K3, fused") < steps.OUR_ERROR


@pytest.mark.parametrize("tokens", [1, 4])
def test_glms_specialised_decode_gets_the_layouts_that_it_compiled(tokens, one_layer, monkeypatch):
    stage = pytest.importorskip("vllm.models.glm5next.nvidia.specialized_decode.kda")

    def kernel(layouts, heads, device, *options):
        def run(x, weight, _, conv_state, low_rank_g, beta, A_log, dt_bias, slots, state, *more):
            out, z, norm_weight, lower_bound, _, eps, g_weight, *accepted, _ = more
            tensors = [x, weight, dt_bias, conv_state, low_rank_g, beta, A_log, dt_bias, slots]
            tensors += [state, out, z, norm_weight, g_weight, *accepted]
            assert tuple(map(stage.layout, tensors)) == layouts
            assert all(x.data_ptr() % 16 == 0 for x in tensors)
            step_with_packed_weights(
                *(x, weight, low_rank_g @ g_weight.T, beta, state),
                **{"conv_state": conv_state, "A_log": A_log, "dt_bias": dt_bias, "slots": slots},
                **{"z": z, "norm_weight": norm_weight, "norm_eps": eps.value, "out": out},
                lower_bound=lower_bound.value,
                num_accepted=accepted[0] if accepted else None,
            )

        return run

    monkeypatch.setattr(stage, "executable", kernel)
    monkeypatch.setattr(stage, "to_cute", lambda tensor, alignment: tensor)
    monkeypatch.setattr(stage, "stream", lambda device: None)
    shape = shrunk(kda.Shape, log_capacity=4)(tokens, 1, kda.GLM_HEADS, projects_g=True)
    assert error_over_a_few_steps(kda, shape, "GLM, specialised") < steps.OUR_ERROR


@pytest.mark.parametrize("contender", prefill.PEERS[prefill.KDA_LAYER], ids=lambda x: x.setting)
def test_vllms_kda_prefill_layers_follow_the_oracle(contender, interpreted_vllm, monkeypatch):
    """Our op stands in for FlashKDA, between vLLM's conv, gather, scatter and norm."""
    if metadata.version("vllm").startswith("0.35"):
        pytest.skip("vLLM 0.35 gathers states only on a GPU")

    def fwd(a):
        assert all(x.is_contiguous() for x in (a.g, a.out, a.initial_state, a.final_state))
        assert all(x.is_contiguous() == ("Kimi" in contender.setting) for x in (a.q, a.k, a.v))
        assert (a.A_log.dtype, a.dt_bias.dtype) == (torch.float32, torch.float32)
        same = ("A_log", "dt_bias", "lower_bound", "scale", "cu_seqlens")
        prefill_delta_rule(
            *(x[0] for x in (a.q, a.k, a.v, a.g, a.beta)),
            a.final_state.copy_(a.initial_state),
            **{name: getattr(a, name) for name in same},
            out=a.out[0],
        )

    ops = {"fwd": op_with_schema("_flashkda_C", "fwd", fwd), "get_workspace_size": lambda *a: 1}
    monkeypatch.setitem(sys.modules, "vllm._flashkda_C", SimpleNamespace())
    monkeypatch.setattr(torch.ops, "_flashkda_C", SimpleNamespace(**ops), raising=False)
    monkeypatch.setattr(prefill, "DeltaCase", partial(prefill.DeltaCase, **SMALL_FP16_HEADS))
    trial = prefill.trial(prefill.Shape(prefill.KDA_LAYER, 2, 7, 2, 2), "cpu")
    assert trial.check(contender) < PEER_ERROR / 8


@pytest.mark.parametrize("load", [(1, 1), (1, 3), (4, 1), (4, 3)], ids=str)
def test_vllms_update_does_the_same_work(load, interpreted_vllm, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    row = runner.measure(mamba.SUITE, TinyMamba(*load), cpu(), 1e9)
    assert (list(row["speed_up"]), list(row["problems"])) == (["vLLM"], ["FlashInfer"])


def test_vllms_update_is_tuned_once_and_on_copies(interpreted_vllm, monkeypatch):
    from vllm.model_executor.layers.mamba.ops import mamba_ssm

    timed, launches, update = [], [], mamba_peers._update

    def times(calls):
        timed.append(calls)
        return dict.fromkeys(calls, 2.0) | {"(8, 2)": 1.0}

    def watched(arguments):
        launches.append(mamba_ssm.try_get_optimal_ssm_config(8, 16, 1, 6, "float32", False))
        return update(arguments)

    monkeypatch.setattr(timing, "microseconds_per_call", times)
    monkeypatch.setattr(mamba_peers, "_update", watched)
    monkeypatch.setattr(mamba_peers, "is_tuned", lambda state: False)
    monkeypatch.setattr(mamba_peers, "_fastest", {})
    contenders = [x for x in mamba.CONTENDERS if x.name in ("ebbtide", "vLLM")]
    for _ in range(2):
        assert "vLLM" in measure(mamba.SUITE, TinyMamba(1, 1), contenders)["speed_up"]
    tuning = len(mamba_peers.LAUNCHES)
    assert launches[:tuning] == list(mamba_peers.LAUNCHES)
    assert (set(launches[tuning:]), len(timed)) == ({(8, 2)}, 1)


@pytest.mark.parametrize("tokens", [4, 32])
def test_flash_attention_gets_arguments_that_vllm_takes(tokens, monkeypatch):
    """The package needs its CUDA extensions, so only its interface is loaded."""
    file = Path(util.find_spec("vllm").origin).with_name("vllm_flash_attn")
    spec = util.spec_from_file_location("interface", file / "flash_attn_interface.py")
    spec.loader.exec_module(real := util.module_from_spec(spec))
    names = "flash_attn_varlen_func", "get_scheduler_metadata"
    binders = {name: inspect.signature(getattr(real, name)).bind for name in names}
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", SimpleNamespace(**binders))

    shape, calls = attention.Shape(2, tokens, 128, 4, 2, 64), []
    for contender in (x for x in attention.contenders(shape) if x.name.startswith("FA")):
        given = contender.build(a := shape.draw("cpu", 0))().arguments
        assert (given["max_seqlen_q"], given["max_seqlen_k"]) == (tokens, 128)
        assert given["out"] is a["out"]
        assert torch.equal(given["v"].float(), a["v_cache"].float())
        assert ("scheduler_metadata" in given) == (given["fa_version"] == 3)
        calls.append(
            (contender.name, given["fa_version"], given["q"].itemsize, given["num_splits"])
        )
    kinds = [("FA4", 4, 1), ("FA3", 3, 1)]
    assert calls == [(*x, splits) for splits in ((0, 32) if tokens == 4 else (0,)) for x in kinds]


@pytest.mark.parametrize(
    "shape", [mamba.Shape(1, 2), mamba.Shape(4, 1), mamba.Shape(4, 2, heads=96, dim=80)], ids=str
)
def test_flashinfer_gets_what_its_binding_demands(shape, monkeypatch):
    pytest.importorskip("flashinfer")
    module, calls = import_module("flashinfer.mamba.selective_state_update"), []

    def built_for(device, *options, **rounding):
        return SimpleNamespace(selective_state_update=lambda *a: calls.append((options, a)))

    monkeypatch.setattr(module, "get_selective_state_update_module", built_for)
    arguments = shape.draw("cpu", 0)
    assert mamba_peers.flashinfer_update(arguments)() is arguments["out"]
    [(options, (state, x, dt, A, B, C, D, _, dt_bias, *_))] = calls
    assert options[5:8] == (shape.dim, shape.dstate, shape.tokens)
    assert dt.dtype == D.dtype == dt_bias.dtype
    assert (A.stride(), D.stride(), dt_bias.stride()) == ((1, 0, 0), (1, 0), (1, 0))
    assert (x.stride()[1:], dt.stride()[1:]) == ((shape.dim, 1), (1, 0))
    assert B.stride()[1:] == C.stride()[1:] == (shape.dstate, 1)
    assert state[0].is_contiguous()
    assert arguments["out"].is_contiguous()
    for tensor in (state, x, B, C):  # for TMA
        assert tensor.storage_offset() * tensor.itemsize % 128 == 0
        assert tensor.stride(0) * tensor.itemsize % 16 == 0
