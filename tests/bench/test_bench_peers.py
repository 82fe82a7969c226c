"""The peers' calls: vLLM's Triton kernels in the interpreter, and the others' arguments."""

import inspect
import sys
from importlib import import_module, metadata, util
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from bench_fakes import GDN_SIZES, MAMBA_SIZES, TinyMamba, cpu, measure, shrunk

from ebbtide.bench import runner, steps, timing
from ebbtide.bench.layers import PEER_ERROR
from ebbtide.bench.peers import mamba as mamba_peers
from ebbtide.bench.suite import Mismatch
from ebbtide.bench.suites import attention, deferred, mamba, mamba_deferred

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_layers")]
# Triton's interpreter has no bf16 arithmetic.
SHAPES = {
    deferred: shrunk(deferred.Shape, **GDN_SIZES, dtype=torch.float16),
    mamba_deferred: shrunk(mamba_deferred.Shape, **MAMBA_SIZES, dtype=torch.float16),
}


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
    kinds = [("FA3 FP8", 3, 1), ("FA3 bf16", 3, 2), ("FA4", 4, 1)]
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
