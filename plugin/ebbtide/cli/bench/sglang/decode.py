"""SGLang's kernels and ours. After either's verify, SGLang's own kernel commits the last draft."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.mamba.mamba_state_scatter_triton import fused_mamba_state_scatter_with_mask
from sglang.kernels.ops.mamba.triton_ops.ssu_dispatch import TritonSSUBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import _reconstruct_ssm_from_tuples
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from torch import Tensor

from ebbtide import fused_delta_step
from ebbtide.checks.draw import Arguments
from ebbtide.cli.bench.contenders import Builder, Call
from ebbtide.sglang import mamba
from ebbtide.sglang.delta_verify import EbbtideGDNKernel, EbbtideKDAKernel

PEER = "SGLang"
NORM_EPS = 1e-6


def builders(work: str) -> dict[str, Builder]:
    pairs: dict[str, tuple[Builder, Builder]] = {
        "GDN decode": (_fused_step, _gdn_layer),
        "KDA decode": (_fused_step, _kda_layer),
        "GDN verify": _both(_delta_verify, EbbtideGDNKernel(), TritonGDNKernel()),
        "KDA verify": _both(_delta_verify, EbbtideKDAKernel(), TritonKDAKernel()),
        "Mamba-2 decode": _both(_mamba_step, mamba.update, TritonSSUBackend()),
        "Mamba-2 verify": _both(_mamba_step, mamba.update, TritonSSUBackend()),
    }
    return dict(zip(("ebbtide", PEER), pairs[work], strict=True))


def _both(build: Callable[..., Call], ours: object, stock: object) -> tuple[Builder, Builder]:
    return partial(build, ours), partial(build, stock)


def _fused_step(a: Arguments) -> Call:
    return partial(fused_delta_step, **a)


def _packed(a: Arguments, *names: str) -> Tensor:
    return torch.cat([a[name].flatten(1) for name in names], 1)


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
    from sglang.kernels.ops.attention.fla.layernorm_gated import layernorm_fn
    from sglang.kernels.ops.attention.triton_gdn_fused_proj import (
        fused_qkvzba_causal_conv1d_update_contiguous as unpack_and_convolve,
    )

    heads, size = a["v"].shape[1:]
    convolve = partial(
        unpack_and_convolve,
        *(_packed(a, *"qkvz"), _packed(a, "beta", "g")),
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
        out, z = recur(qkv, g, beta).reshape(-1, size), z.reshape(-1, size)
        return layernorm_fn(out, a["norm_weight"], None, z=z, eps=NORM_EPS, is_rms_norm=True)

    return call


def _kda_layer(a: Arguments) -> Call:
    from sglang.kernels.ops.attention.fla.fused_norm_gate import rms_norm_gated
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

    packed, z, recur = _packed(a, *"qkv"), a["z"].contiguous(), _packed_decode(TritonKDAKernel(), a)

    def call() -> Tensor:
        qkv = causal_conv1d_update(
            packed, a["conv_state"], a["conv_weight"], None, "silu", conv_state_indices=a["slots"]
        )
        out = recur(qkv, a["g"], a["beta"])
        return rms_norm_gated(out, z, a["norm_weight"], None, "sigmoid", eps=NORM_EPS)

    return call


def _snapshots(state: Tensor, slots: Tensor, tokens: int) -> tuple[Tensor, Callable[[], None]]:
    """A buffer for the state after each token, and the commit."""
    buffer = state.new_empty((len(slots), tokens, *state.shape[1:]))
    last = torch.full_like(slots, tokens - 1)
    return buffer, partial(
        fused_mamba_state_scatter_with_mask, state[None], buffer[None], slots, last
    )


def _tuples(state: Tensor, slots: Tensor, tokens: int) -> tuple[Arguments, Callable[[], None]]:
    """Buffers for each token's terms, and their replay."""
    heads, value_dim, key_dim = state.shape[1:]
    terms = [
        state.new_empty((len(slots), tokens, heads, *channels), dtype=torch.float32)
        for channels in ((value_dim,), (key_dim,), ())
    ]
    rows = torch.arange(len(slots), device=slots.device)
    replay = partial(
        _reconstruct_ssm_from_tuples,
        *(x[None] for x in (state, *terms)),
        *(slots.long(), rows, torch.full_like(slots, tokens - 1)),
    )
    return {f"{name}_states_buffer": x for name, x in zip("ukg", terms, strict=True)}, replay


def _delta_verify(kernel: Any, a: Arguments) -> Call:
    state, slots = a["state"], a["slots"]
    tokens = len(a["q"]) // len(slots)
    if isinstance(kernel, TritonGDNKernel):
        buffers, commit = _tuples(state, slots, tokens)
    else:
        snapshots, commit = _snapshots(state, slots, tokens)
        buffers = {"intermediate_states_buffer": snapshots}
    rows = torch.arange(len(slots) + 1, dtype=torch.int32, device=slots.device)
    verify = partial(
        kernel.target_verify,
        **{name: a[name][None] for name in "qkv"},
        **{"intermediate_states_buffer": None} | buffers,
        a=a["g"].flatten(1),
        b=a["beta"],
        A_log=a["A_log"],
        dt_bias=a["dt_bias"].flatten(),
        ssm_states=state,
        cache_indices=slots,
        query_start_loc=rows * tokens,
        intermediate_state_indices=rows[:-1],
        cache_steps=tokens,
        retrieve_parent_token=None,
    )
    return lambda: (verify(), commit())[0]


def _mamba_step(update: Callable[..., None], a: Arguments) -> Call:
    slots = a["state_batch_indices"]
    options = {name: a[name] for name in ("D", "dt_bias", "dt_softplus", "out")}
    run = partial(update, *map(a.get, ("state", "x", "dt", "A", "B", "C")), **options)
    if a["x"].ndim == 3:
        return lambda: (run(state_batch_indices=slots), a["out"])[1]
    snapshots, commit = _snapshots(a["state"], slots, a["x"].shape[1])
    verify = partial(
        run,
        state_batch_indices=slots,
        disable_state_update=True,
        intermediate_states_buffer=snapshots,
        intermediate_state_indices=torch.arange(len(slots), dtype=torch.int32, device=slots.device),
        cache_steps=a["x"].shape[1],
    )
    return lambda: (verify(), commit(), a["out"])[2]
