"""All that a layer does between its projections: a conv, a prefill, and the gated norm."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from ebbtide.bench.prefill.contenders import Call
from ebbtide.bench.prefill.shapes import GDN_DECAYS, HEAD_DIM, Shape
from ebbtide.checks.draw import Arguments

CONV_WIDTH = 4
NORM_EPS = 1e-6
Conv = Callable[[], Arguments]  # gives the prefill's inputs


def around(prefill: Call, shape: Shape, a: Arguments, is_peer: bool) -> Call:
    """`prefill` was built for `a`, whose inputs now stand for the projections."""
    z, weight = a["v"], a["v"].new_ones(HEAD_DIM)
    gate = "silu" if shape.work == "GDN" else "sigmoid"
    if not is_peer:
        norm = {"z": z, "norm_weight": weight, "norm_eps": NORM_EPS, "gate": gate}
        return partial(prefill, **_our_conv(shape, a), **norm)

    from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm

    conv = _gdn_conv(shape, a) if shape.work == "GDN" else _kda_conv(a)

    def call() -> Tensor:
        out = prefill(**conv()).flatten(1)
        fused_gdn_gated_rms_norm(
            out, z.flatten(1), weight, out, NORM_EPS, shape.value_heads, HEAD_DIM, True, gate
        )
        return out.view_as(z)

    return call


def _conv_arguments(x: Tensor, a: Arguments) -> Arguments:
    taps = torch.linspace(-1, 1, CONV_WIDTH, device=x.device, dtype=x.dtype)
    return {
        "weight": taps.repeat(x.shape[1], 1),
        "conv_states": x.new_zeros(len(a["state"]), CONV_WIDTH - 1, x.shape[1]).mT,
        "query_start_loc": a["cu_seqlens"],
        "cache_indices": a["slots"],
        "has_initial_state": torch.ones_like(a["slots"], dtype=torch.bool),
    }


def _packed(a: Arguments) -> Tensor:
    return torch.cat([a[name].flatten(1) for name in "qkv"], 1)


def _raw_gdn_gates(shape: Shape, a: Arguments) -> tuple[Tensor, Arguments]:
    """Values for both g and beta, and the parameters that finish them."""
    per_head = a["beta"][0]
    return a["beta"].logit().to(a["v"].dtype), {
        "A_log": torch.full_like(per_head, math.log(-GDN_DECAYS[shape.decay])),
        "dt_bias": torch.zeros_like(per_head),
    }


def _our_conv(shape: Shape, a: Arguments) -> Arguments:
    """The op's arguments for starting from the projections."""
    x = _packed(a)
    conv = _conv_arguments(x, a)
    heads = x.unflatten(1, (-1, HEAD_DIM)).tensor_split([shape.key_heads, 2 * shape.key_heads], 1)
    arguments = dict(zip("qkv", heads, strict=True))
    arguments |= {"conv_weight": conv["weight"], "conv_state": conv["conv_states"]}
    if shape.work == "KDA":
        return arguments
    raw, parameters = _raw_gdn_gates(shape, a)
    return arguments | parameters | {"g": raw, "beta": raw, "l2_norm": True}


def _gdn_conv(shape: Shape, a: Arguments) -> Conv:
    """It also does the L2 norm and the gates. FlashInfer takes decays, not their logs."""
    from vllm.model_executor.layers.mamba.ops.gdn_prefill_conv import gdn_prefill_conv

    x, (raw, parameters) = _packed(a), _raw_gdn_gates(shape, a)
    run = partial(
        gdn_prefill_conv,
        x,
        **_conv_arguments(x, a),
        a=raw,
        b=raw,
        **parameters,
        num_k_heads=shape.key_heads,
        head_dim=HEAD_DIM,
        output_g_exp=True,
    )
    return lambda: dict(zip(("q", "k", "v", "g", "beta"), run(), strict=True))


def _kda_conv(a: Arguments) -> Conv:
    """A launch for each of q, k and v, since FlashKDA takes them dense."""
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    counts, rows, offsets = compute_causal_conv1d_metadata(
        a["cu_seqlens"].cpu(), device=a["v"].device
    )
    plan = SimpleNamespace(nums_dict=counts, batch_ptr=rows, token_chunk_offset_ptr=offsets)
    inputs = {name: a[name].flatten(1) for name in "qkv"}
    runs = {
        name: partial(causal_conv1d_fn, x.T, bias=None, metadata=plan, **_conv_arguments(x, a))
        for name, x in inputs.items()
    }
    return lambda: {name: run().T.view_as(a[name]) for name, run in runs.items()}
