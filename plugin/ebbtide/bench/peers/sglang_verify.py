"""A verify step of several layers, and its one commit, on SGLang's kernels or ours."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.kernels.ops.mamba import mamba_state_scatter_triton as scatter
from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update
from sglang.kernels.ops.mamba.triton_ops.ssu_dispatch import TritonSSUBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import _reconstruct_ssm_from_tuples
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.model_executor.forward_mode import ForwardMode
from torch import Tensor

from ebbtide import StateLog, deferred_delta_step, deferred_mamba_step
from ebbtide.bench.mamba_layer import POSITIONAL, conv_input, update_arguments
from ebbtide.bench.peers.gdn import packed
from ebbtide.bench.peers.sglang import gdn_norm, kda_norm
from ebbtide.bench.suite import Call
from ebbtide.checks.draw import Arguments
from ebbtide.engines.common.projections import Heads
from ebbtide.engines.sglang.state_log.cache import LoggedCache, overlapping
from ebbtide.engines.sglang.state_log.pool_log import VerifyLog


class Model:
    """Copies of a layer in stacked pools. The given layer is the first. Every draft is kept."""

    def __init__(self, family: str, layer: Arguments, layers: int) -> None:
        self.family, self.slots = family, layer["slots"]
        self.tokens = len(layer["out"]) // len(self.slots)
        self.rows = torch.arange(len(self.slots), dtype=torch.int32, device=self.slots.device)
        self.last = torch.full_like(self.rows, self.tokens - 1, dtype=torch.int64)
        # The last two say that the radix cache asks for no state, as in most steps.
        self.commit = (self.slots, self.last, *[torch.full_like(self.last, -1)] * 2)
        value_heads, value_dim, key_dim = layer["state"].shape[1:]
        key_heads = layer["B" if family == "Mamba-2" else "k"].shape[1]
        self.heads = Heads(key_heads, value_heads, key_dim, value_dim)

        history = layer["conv_state"].mT if family == "KDA" else layer["conv_state"]
        self.states, self.histories = (torch.stack([x] * layers) for x in (layer["state"], history))
        self.layers = [layer, *(_copy(layer) for _ in range(layers - 1))]
        for own, state, history in zip(self.layers, self.states, self.histories, strict=True):
            own |= {"state": state, "conv_state": history.mT if family == "KDA" else history}

    def scratch(self, *shape: int, dtype: torch.dtype) -> Tensor:
        leading = (len(self.layers), len(self.rows), self.tokens)
        return self.states.new_empty((*leading, *shape), dtype=dtype)

    def cache(self, snapshots: Tensor | None) -> Any:
        windows = self.scratch(*self.histories.shape[2:], dtype=self.histories.dtype)
        if self.family != "KDA":
            windows = overlapping(windows, channels_last=False)[1]
        return MambaPool.SpeculativeState(
            conv=[self.histories],
            temporal=self.states,
            intermediate_ssm=snapshots,
            intermediate_conv_window=[windows],
        )


def _copy(layer: Arguments) -> Arguments:
    """Weights have their own memory in each layer. Inputs are shared, as fresh ones are in L2."""
    weights = ("conv_weight", "conv_bias", "norm_weight", "A", "A_log", "D", "dt_bias")
    return layer | {name: layer[name].clone() for name in weights if layer.get(name) is not None}


def _in_turn(steps: list[Call], *commits: Callable[[], object]) -> Call:
    """A call that runs the steps and then the commits, and gives the first layer's output."""
    # SGLang caches its conv commit's pointer table for one pool, and a graph can't rebuild it.
    tables: dict[object, object] = {}

    def call() -> Tensor:
        scatter._conv_multi_meta_cache = tables
        outputs = [step() for step in steps]
        for commit in commits:
            commit()
        return outputs[0]

    return call


def ours(model: Model) -> Call:
    """On a log of one step, since a graph of one step would miss a lasting log's write-backs."""
    is_kda, rows = model.family == "KDA", len(model.slots)
    cache, scratch = LoggedCache.without_snapshots(model.cache(None), rows, is_kda)
    entries = StateLog.allocate(
        **model.heads._asdict(),
        layers=len(model.layers),
        rows=rows,
        capacity=model.tokens,
        channel_decay=is_kda,
        split=False,
        device=model.states.device,
    )
    log, op = VerifyLog(model.states, entries, scratch), partial(deferred_delta_step)
    if model.family == "Mamba-2":
        op = partial(deferred_mamba_step, arrivals=log.arrivals)
    drafts = SimpleNamespace(draft_token_num=model.tokens)
    batch: Any = SimpleNamespace(forward_mode=ForwardMode.TARGET_VERIFY, spec_info=drafts)
    steps: list[Call] = [
        partial(op, **a | log.route(n, batch, model.slots, len(a["out"]))[1])
        for n, a in enumerate(model.layers)
    ]
    commit_histories = partial(scatter.scatter_conv_windows_after_mtp_verify, cache, *model.commit)
    return _in_turn(steps, partial(log.commit, *model.commit), commit_histories)


def stock(model: Model) -> Call:
    commit = scatter.scatter_mamba_states_after_mtp_verify
    if model.family != "GDN":
        cache = model.cache(model.scratch(*model.states.shape[2:], dtype=model.states.dtype))
        step = _kda if model.family == "KDA" else _mamba
        steps = [step(model, a, cache.at_layer_idx(n)) for n, a in enumerate(model.layers)]
        return _in_turn(steps, partial(commit, cache, *model.commit))

    cache, (_, heads, key_dim, value_dim) = model.cache(None), model.heads
    terms = [
        model.scratch(heads, *size, dtype=torch.float32) for size in ((value_dim,), (key_dim,), ())
    ]
    steps = [
        _gdn(model, a, cache.at_layer_idx(n), [x[n] for x in terms])
        for n, a in enumerate(model.layers)
    ]
    replay = partial(_reconstruct_ssm_from_tuples, model.states, *terms, model.slots, model.rows)
    track_slots, tracked = model.commit[2:]
    return _in_turn(
        steps,
        partial(replay, tracked, track_slots),
        partial(replay, model.last),
        partial(commit, cache, *model.commit, skip_ssm=True),
    )


def _conv(model: Model, a: Arguments, cache: Any) -> Callable[[Tensor], Tensor]:
    windows = cache.intermediate_conv_window[0]
    run = partial(
        causal_conv1d_update,
        conv_state=a["conv_state"],
        weight=a["conv_weight"],
        bias=a["conv_bias"],
        activation="silu",
        conv_state_indices=model.slots,
        intermediate_conv_window=windows.mT if model.family == "KDA" else windows,
        intermediate_state_indices=model.rows,
    )
    return lambda x: run(x.unflatten(0, (-1, model.tokens)).mT).mT.flatten(0, 1)


def _recurrence(model: Model, kernel: Any, a: Arguments, **buffers: Any) -> Call:
    """The call takes q | k | v, g and beta."""
    starts = torch.arange(len(model.rows) + 1, device=model.rows.device).int() * model.tokens
    run = partial(
        kernel.target_verify,
        **buffers,
        A_log=a["A_log"],
        dt_bias=a["dt_bias"].flatten(),
        ssm_states=a["state"],
        cache_indices=model.slots,
        query_start_loc=starts,
        intermediate_state_indices=model.rows,
        cache_steps=model.tokens,
        retrieve_parent_token=None,
    )

    def call(qkv: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        q, k, v = (x[None] for x in model.heads.qkv(qkv))
        return run(q=q, k=k, v=v, a=g, b=beta)

    return call


def _gdn(model: Model, a: Arguments, cache: Any, terms: list[Tensor]) -> Call:
    from sglang.kernels.ops.attention.triton_gdn_fused_proj import (
        fused_qkvzba_split_reshape_cat_contiguous as unpack,
    )

    buffers = {f"{name}_states_buffer": x for name, x in zip("ukg", terms, strict=True)}
    recur = _recurrence(model, TritonGDNKernel(), a, intermediate_states_buffer=None, **buffers)
    projections, convolve = (packed(a, *"qkvz"), packed(a, "beta", "g")), _conv(model, a, cache)

    def call() -> Tensor:
        qkv, z, beta, g = unpack(*projections, *model.heads)
        return gdn_norm(a, recur(convolve(qkv), g, beta), z)

    return call


def _kda(model: Model, a: Arguments, cache: Any) -> Call:
    snapshots = cache.intermediate_ssm
    recur = _recurrence(model, TritonKDAKernel(), a, intermediate_states_buffer=snapshots)
    qkv, z, convolve = packed(a, *"qkv"), a["z"].contiguous(), _conv(model, a, cache)
    return lambda: kda_norm(a, recur(convolve(qkv), a["g"].flatten(1), a["beta"]), z)


def _mamba(model: Model, a: Arguments, cache: Any) -> Call:
    convolve, update = _conv(model, a, cache), TritonSSUBackend()

    def call() -> Tensor:
        given = update_arguments(a, convolve(conv_input(a)))
        for name in ("x", "dt", "B", "C", "out"):
            given[name] = given[name].unflatten(0, (-1, model.tokens))
        update(
            *map(given.get, POSITIONAL),
            **{name: given[name] for name in ("D", "dt_bias", "dt_softplus", "out")},
            state_batch_indices=model.slots,
            disable_state_update=True,
            intermediate_states_buffer=cache.intermediate_ssm,
            intermediate_state_indices=model.rows,
            cache_steps=model.tokens,
        )
        return a["out"]

    return call
