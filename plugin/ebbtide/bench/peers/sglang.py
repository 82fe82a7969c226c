"""A layer's decode and prefill on SGLang's Triton kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.kernels.ops.mamba.triton_ops.ssu_dispatch import TritonSSUBackend
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from torch import Tensor

from ebbtide.bench.mamba_layer import POSITIONAL
from ebbtide.bench.peers.gdn import NORM_EPS, packed
from ebbtide.bench.peers.prefill import INPUTS
from ebbtide.bench.suite import Call
from ebbtide.checks.draw import Arguments


def gdn_norm(a: Arguments, out: Tensor, z: Tensor) -> Tensor:
    from sglang.kernels.ops.attention.fla.layernorm_gated import layernorm_fn

    out, z = (x.reshape(-1, x.shape[-1]) for x in (out, z))
    return layernorm_fn(out, a["norm_weight"], None, z=z, eps=NORM_EPS, is_rms_norm=True)


def kda_norm(a: Arguments, out: Tensor, z: Tensor) -> Tensor:
    from sglang.kernels.ops.attention.fla.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(out, z, a["norm_weight"], None, "sigmoid", eps=NORM_EPS)


def _packed_decode(kernel: Any, a: Arguments) -> Call:
    """The call takes q | k | v, g and beta."""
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


def gdn_decode(a: Arguments) -> Call:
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


def kda_decode(a: Arguments) -> Call:
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

    qkv, z, recur = packed(a, *"qkv"), a["z"].contiguous(), _packed_decode(TritonKDAKernel(), a)

    def call() -> Tensor:
        convolved = causal_conv1d_update(
            qkv, a["conv_state"], a["conv_weight"], None, "silu", conv_state_indices=a["slots"]
        )
        return kda_norm(a, recur(convolved, a["g"], a["beta"]), z)

    return call


def mamba_decode(a: Arguments, update: Callable[..., None] | None = None) -> Call:
    """`update` replaces SGLang's kernel, and is called in the same way."""
    options = {x: a[x] for x in ("D", "dt_bias", "dt_softplus", "state_batch_indices", "out")}
    run = partial(update or TritonSSUBackend(), *map(a.get, POSITIONAL), **options)
    return lambda: (run(), a["out"])[1]


def prefill(a: Arguments) -> Call:
    inputs = [a[name][None] for name in INPUTS]
    given = {"ssm_states": a["state"], "cache_indices": a["slots"]}
    given["query_start_loc"] = a["cu_seqlens"]
    if "A_log" not in a:
        gdn = partial(TritonGDNKernel().extend, *inputs, **given, use_qk_l2norm_in_kernel=False)
        return lambda: gdn()[0][0]
    given |= {"A_log": a["A_log"], "dt_bias": a["dt_bias"].flatten(), "beta_is_raw": True}
    kda = partial(TritonKDAKernel().extend, *inputs, **given, lower_bound=a["lower_bound"])
    return lambda: kda()[0]
