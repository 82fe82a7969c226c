"""GDN's and KDA's prefill, from a pool of states and back into it, and the layer around it.

A prefill's call takes keywords that replace the inputs that it was built for.
"""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from ebbtide.bench.peers import kda
from ebbtide.bench.peers.gdn import NORM_EPS, packed, projected_qkv
from ebbtide.bench.suite import Call
from ebbtide.checks.draw import Arguments

INPUTS = ("q", "k", "v", "g", "beta")
CONV_WIDTH = 4
Conv = Callable[[], Arguments]  # It gives the prefill's inputs.


def flashinfer(a: Arguments, split: str | bool = "auto", in_place: bool = True) -> Call:
    """`split` lets it divide a sequence among CTAs, and `in_place` gives it the pool itself."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    run = partial(
        chunk_gated_delta_rule,
        **{name: a[name] for name in ("q", "k", "v", "beta", "cu_seqlens")},
        g=a["g"].exp(),
        output=a["out"],
        output_final_state=True,
        use_cp=split,
        backend="flashinfer",
    )
    if not in_place:
        return _gather_and_scatter(a, lambda states, **x: run(initial_state=states, **x)[1])
    pool, slots = a["state"], a["slots"]
    run = partial(run, state_indices=slots, max_seqlen=len(a["q"]) // len(slots))
    return lambda **inputs: run(initial_state=pool, output_state=pool, **inputs)[0]


def flashkda(a: Arguments) -> Call:
    import vllm._flashkda_C  # noqa: F401

    ops, (tokens, heads, size) = torch.ops._flashkda_C, a["q"].shape
    workspace_bytes = ops.get_workspace_size(tokens, heads, len(a["slots"]))
    workspace = a["q"].new_empty(workspace_bytes, dtype=torch.uint8)
    last = a["state"][a["slots"]]

    def run(states: Tensor, **inputs: Tensor) -> Tensor:
        ops.fwd(
            *((a | inputs)[name][None] for name in INPUTS),
            *(size**-0.5, a["out"][None], workspace, a["A_log"], a["dt_bias"], a["lower_bound"]),
            cu_seqlens=a["cu_seqlens"],
            initial_state=states,
            final_state=last,
        )
        return last

    return _gather_and_scatter(a, run)


def kda_layer(a: Arguments, conv_launches: int) -> Call:
    """vLLM's conv, FlashKDA and norm, for a layer that has its own conv and norm weights."""
    given = {"weight": a["conv_weight"], "conv_states": a["conv_state"]}
    conv, prefill = _kda_conv(projected_qkv(a), a, given, conv_launches), flashkda(a)
    return lambda: kda.gated_norm(a, prefill(**conv()))


def _gather_and_scatter(a: Arguments, run: Call) -> Call:
    """`run` takes the initial states and gives the last ones."""
    from vllm.model_executor.layers.mamba.ops.gather_initial_states import gather_initial_states
    from vllm.model_executor.layers.mamba.ops.scatter_states import scatter_states

    pool, slots = a["state"], a["slots"]
    resumes = torch.ones_like(slots, dtype=torch.bool)

    def call(**inputs: Tensor) -> Tensor:
        scatter_states(pool, run(gather_initial_states(pool, slots, resumes), **inputs), slots)
        return a["out"]

    return call


def our_layer(prefill: Call, a: Arguments, log_decay: float | None) -> Call:
    """Adds a conv and a gated norm to a prefill of `a`. `log_decay` is GDN's, and None for KDA."""
    x, (_, key_heads, size) = packed(a, *"qkv"), a["q"].shape
    conv = _conv_arguments(x, a)
    heads = x.unflatten(1, (-1, size)).tensor_split([key_heads, 2 * key_heads], 1)
    given: Arguments = dict(zip("qkv", heads, strict=True))
    given |= {"conv_weight": conv["weight"], "conv_state": conv["conv_states"], "gate": "sigmoid"}
    if log_decay is not None:
        raw, parameters = _raw_gdn_gates(a, log_decay)
        given |= parameters | {"g": raw, "beta": raw, "l2_norm": True, "gate": "silu"}
    return partial(prefill, **given, z=a["v"], norm_weight=x.new_ones(size), norm_eps=NORM_EPS)


def vllm_layer(prefill: Call, a: Arguments, log_decay: float | None) -> Call:
    """The same work as `our_layer`, with vLLM's conv and norm."""
    from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm

    z, (_, heads, size) = a["v"], a["v"].shape
    weight, gate = z.new_ones(size), "sigmoid" if log_decay is None else "silu"
    if log_decay is None:
        conv = _kda_conv(x := packed(a, *"qkv"), a, _conv_arguments(x, a), launches=3)
    else:
        conv = _gdn_conv(a, log_decay)

    def call() -> Tensor:
        out = prefill(**conv()).flatten(1)
        fused_gdn_gated_rms_norm(out, z.flatten(1), weight, out, NORM_EPS, heads, size, True, gate)
        return out.view_as(z)

    return call


def _conv_arguments(x: Tensor, a: Arguments) -> Arguments:
    taps = torch.linspace(-1, 1, CONV_WIDTH, device=x.device, dtype=x.dtype)
    return {
        "weight": taps.repeat(x.shape[1], 1),
        "conv_states": x.new_zeros(len(a["state"]), CONV_WIDTH - 1, x.shape[1]).mT,
    }


def _conv_routing(a: Arguments) -> Arguments:
    return {
        "query_start_loc": a["cu_seqlens"],
        "cache_indices": a["slots"],
        "has_initial_state": torch.ones_like(a["slots"], dtype=torch.bool),
    }


def _raw_gdn_gates(a: Arguments, log_decay: float) -> tuple[Tensor, Arguments]:
    """A projection that serves as both g and beta, and the parameters that turn it into gates."""
    dt_bias = torch.zeros_like(a["beta"][0])
    parameters = {"A_log": torch.full_like(dt_bias, math.log(-log_decay)), "dt_bias": dt_bias}
    return a["beta"].logit().to(a["v"].dtype), parameters


def _gdn_conv(a: Arguments, log_decay: float) -> Conv:
    """This also does the L2 norm and the gates. FlashInfer takes decays, not their logs."""
    from vllm.model_executor.layers.mamba.ops.gdn_prefill_conv import gdn_prefill_conv

    x, (raw, parameters) = packed(a, *"qkv"), _raw_gdn_gates(a, log_decay)
    given = _conv_arguments(x, a) | _conv_routing(a) | parameters
    given |= {"a": raw, "b": raw, "output_g_exp": True}
    given |= {"num_k_heads": a["q"].shape[1], "head_dim": a["q"].shape[2]}
    return lambda: dict(zip(INPUTS, gdn_prefill_conv(x, **given), strict=True))


def planned_conv(a: Arguments) -> Callable[..., Tensor]:
    """vLLM's Triton conv for these prompts. It takes the inputs, weight, bias and histories."""
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    starts = a["cu_seqlens"]
    counts, rows, offsets = compute_causal_conv1d_metadata(starts.cpu(), device=starts.device)
    plan = SimpleNamespace(nums_dict=counts, batch_ptr=rows, token_chunk_offset_ptr=offsets)
    return partial(causal_conv1d_fn, metadata=plan, **_conv_routing(a))


def _kda_conv(x: Tensor, a: Arguments, given: Arguments, launches: int) -> Conv:
    """GLM convolves q | k | v in one launch. Kimi-K3 takes three, which leave each one dense."""
    run = planned_conv(a)
    weights, histories = given["weight"].chunk(launches), given["conv_states"].chunk(launches, 1)
    parts = list(zip(x.T.chunk(launches), weights, [None] * launches, histories, strict=True))

    def conv() -> Arguments:
        qkv = (y for part in parts for y in run(*part).T.chunk(3 // launches, 1))
        return {name: y.view_as(a[name]) for name, y in zip("qkv", qkv, strict=True)}

    return conv
