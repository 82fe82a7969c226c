"""The classes of SGLang's GDN and KDA layers that we serve, and the projections of each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebbtide.engines.common.projections import Heads
from ebbtide.engines.sglang import api

Inputs = tuple[Tensor, ...]  # q, k and v before the conv, the raw g and beta, and z


def heads_of(core: api.RadixLinearAttention) -> Heads:
    return Heads(core.num_k_heads, core.num_v_heads, core.head_k_dim, core.head_v_dim)


def pool_dtypes_of(runner: api.ModelRunner) -> tuple[torch.dtype, ...]:
    """They are known before the pool is built. A model that gets no pool has none."""
    if not (config := api.mambaish_config(runner.model_config)):
        return ()
    types = config.mamba2_cache_params.dtype
    return types.conv, types.temporal


def _qwen3_5(layer: api.Qwen3_5GatedDeltaNet, hidden: Tensor, batch: api.ForwardBatch) -> Inputs:
    qkvz, ba = layer._forward_input_proj(hidden)
    *qkv, z = heads_of(layer.attn).qkvz(qkvz)
    b, a = ba.chunk(2, 1)
    return *qkv, a, b, z


def _qwen3_next(layer: api.Qwen3GatedDeltaNet, hidden: Tensor, batch: api.ForwardBatch) -> Inputs:
    return heads_of(layer.attn).interleaved(*layer._forward_input_proj(hidden))


def _kimi(layer: api.KimiDeltaAttention, hidden: Tensor, batch: api.ForwardBatch) -> Inputs:
    project = layer.forward_qkvbfg_fused if layer.do_fuse_qkvbfg else layer.forward_qkvbfg
    return _kda_inputs(layer.attn, *project(hidden))


def _kimi_k3(layer: api.KimiK3DeltaAttention, hidden: Tensor, batch: api.ForwardBatch) -> Inputs:
    is_fused = layer.do_fuse_qkvbfg or layer.use_full_rank_gate
    project = layer.forward_qkvbfg_fused if is_fused else layer.forward_qkvbfg
    return _kda_inputs(layer.attn, *project(hidden))


def _glm(layer: api.Glm5NextLinearAttention, hidden: Tensor, batch: api.ForwardBatch) -> Inputs:
    project = layer.forward_qkvbfg_fused if layer.do_fuse_qkvbfg else layer.forward_qkvbfg
    return _kda_inputs(layer.attn, *project(hidden, batch))


def _kda_inputs(
    core: api.RadixLinearAttention, packed: Tensor, b: Tensor, a: Tensor, z: Tensor
) -> Inputs:
    q, k, v = heads_of(core).qkv(packed)
    return q, k, v, a, b, z.view(v.shape)


class LayerClass(NamedTuple):
    project: Callable[[Any, Tensor, api.ForwardBatch], Inputs]
    method: str = "forward"  # the one that our step replaces
    batch_position: int = 1  # of the batch among its arguments, which start with the hidden states
    norm: str = "norm"  # the attribute that holds the gated norm
    out_proj: str | None = "out_proj"  # None if the method's caller applies it
    has_fused_decode: bool = False  # a kernel of SGLang's from the conv to the norm
    has_megakernel: bool = False  # which runs decode and verify without calling the layer
    keeps_prefill_graph: bool = False  # if it is on, since our prefill would break it at each layer


_KIMI = LayerClass(_kimi, batch_position=2, norm="o_norm", out_proj="o_proj")

# By name, since importing a model's module is slow. A subclass may compute something else, and so
# is left to SGLang unless it is listed.
DELTA_LAYERS = {
    "sglang.srt.models.qwen3_5.Qwen3_5GatedDeltaNet": LayerClass(_qwen3_5),
    "sglang.srt.models.qwen3_next.Qwen3GatedDeltaNet": LayerClass(_qwen3_next),
    "sglang.srt.models.kimi_linear.KimiDeltaAttention": _KIMI,
    "sglang.srt.models.bailing_moe_v3.BailingKDA": _KIMI,
    "sglang.srt.models.glm5_next.Glm5NextLinearAttention": LayerClass(
        _glm, norm="o_norm", out_proj="o_proj", has_fused_decode=True, keeps_prefill_graph=True
    ),
    "sglang.srt.models.kimi_k3.KimiK3DeltaAttention": LayerClass(
        _kimi_k3,
        method="forward_pre_o_proj",  # forward may project into the buffer of a fused all-reduce
        norm="o_norm",
        out_proj=None,
        has_fused_decode=True,
        has_megakernel=True,
        keeps_prefill_graph=True,
    ),
}


def class_name(layer: object) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"
