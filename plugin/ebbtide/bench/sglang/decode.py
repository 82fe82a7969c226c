"""A layer's decode step, on SGLang's kernels or ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.mamba.triton_ops.ssu_dispatch import TritonSSUBackend
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from torch import Tensor

from ebbtide import fused_delta_step
from ebbtide.bench.contenders import Builder, Call
from ebbtide.checks.draw import Arguments
from ebbtide.engines.sglang import mamba

PEER = "SGLang"
NORM_EPS = 1e-6


def builders(family: str) -> dict[str, Builder]:
    if family == "Mamba-2":
        updates = {"ebbtide": mamba.update, PEER: TritonSSUBackend()}
        return {name: partial(_mamba_step, update) for name, update in updates.items()}
    return {"ebbtide": _fused_step, PEER: _gdn_layer if family == "GDN" else _kda_layer}


def _fused_step(a: Arguments) -> Call:
    return partial(fused_delta_step, **a)


def packed(a: Arguments, *names: str) -> Tensor:
    return torch.cat([a[name].flatten(1) for name in names], 1)


def gdn_norm(a: Arguments, out: Tensor, z: Tensor) -> Tensor:
    from sglang.kernels.ops.attention.fla.layernorm_gated import layernorm_fn

    out, z = (x.reshape(-1, x.shape[-1]) for x in (out, z))
    return layernorm_fn(out, a["norm_weight"], None, z=z, eps=NORM_EPS, is_rms_norm=True)


def kda_norm(a: Arguments, out: Tensor, z: Tensor) -> Tensor:
    from sglang.kernels.ops.attention.fla.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(out, z, a["norm_weight"], None, "sigmoid", eps=NORM_EPS)


def _packed_decode(kernel: Any, a: Arguments) -> Callable[..., Tensor]:
    """It takes q | k | v, g and beta."""
    heads, size = a["v"].shape[1:]
    return partial(
        kernel.packed_decode,
        A_log=a["A_log"],
        dt_bias=a["dt_bias"],
        scale=size**-0.5,
        ssm_states=a["state"],
        cache_indices=a["slots"],
        num_v_heads=heads,
        head_v_dim=size,
    )


def _gdn_layer(a: Arguments) -> Call:
    from sglang.kernels.ops.attention.triton_gdn_fused_proj import (
        fused_qkvzba_causal_conv1d_update_contiguous as unpack_and_convolve,
    )

    heads, size = a["v"].shape[1:]
    convolve = partial(
        unpack_and_convolve,
        *(packed(a, *"qkvz"), packed(a, "beta", "g")),
        *(a["conv_state"], a["conv_weight"], None, a["slots"]),
        qkv_dim=len(a["conv_weight"]),
        v_dim=heads * size,
        num_v_heads=heads,
        head_v_dim=size,
        activation="silu",
    )
    recur = _packed_decode(TritonGDNKernel(), a)

    def call() -> Tensor:
        qkv, z, beta, g = convolve()
        return gdn_norm(a, recur(qkv, g, beta), z)

    return call


def _kda_layer(a: Arguments) -> Call:
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

    qkv, z, recur = packed(a, *"qkv"), a["z"].contiguous(), _packed_decode(TritonKDAKernel(), a)

    def call() -> Tensor:
        convolved = causal_conv1d_update(
            qkv, a["conv_state"], a["conv_weight"], None, "silu", conv_state_indices=a["slots"]
        )
        return kda_norm(a, recur(convolved, a["g"], a["beta"]), z)

    return call


def _mamba_step(update: Callable[..., None], a: Arguments) -> Call:
    options = {
        name: a[name] for name in ("D", "dt_bias", "dt_softplus", "state_batch_indices", "out")
    }
    run = partial(update, *map(a.get, ("state", "x", "dt", "A", "B", "C")), **options)
    return lambda: (run(), a["out"])[1]
