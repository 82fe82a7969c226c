"""The classes of SGLang's GDN and KDA layers that we serve, and the projections of each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ebbtide.engines.common.projections import Heads
from ebbtide.engines.sglang import api

Inputs = tuple[Tensor, ...]  # q, k and v before the conv, the raw g and beta, and z


def heads_of(core: api.RadixLinearAttention) -> Heads:
    return Heads(core.num_k_heads, core.num_v_heads, core.head_k_dim, core.head_v_dim)


def _qwen3_5(layer: api.Qwen3_5GatedDeltaNet, hidden: Tensor) -> Inputs:
    qkvz, ba = layer._forward_input_proj(hidden)
    *qkv, z = heads_of(layer.attn).qkvz(qkvz)
    b, a = ba.chunk(2, 1)
    return *qkv, a, b, z


def _qwen3_next(layer: api.Qwen3GatedDeltaNet, hidden: Tensor) -> Inputs:
    return heads_of(layer.attn).interleaved(*layer._forward_input_proj(hidden))


def _kimi(layer: api.KimiDeltaAttention, hidden: Tensor) -> Inputs:
    project = layer.forward_qkvbfg_fused if layer.do_fuse_qkvbfg else layer.forward_qkvbfg
    packed, b, a, z = project(hidden)
    q, k, v = heads_of(layer.attn).qkv(packed)
    return q, k, v, a, b, z.view(v.shape)


class LayerClass(NamedTuple):
    project: Callable[[Any, Tensor], Inputs]
    norm: str = "norm"  # the attribute that holds the gated norm
    out_proj: str = "out_proj"
    batch_position: int = 0  # of the batch among forward's arguments, after the hidden states


# By name, since importing a model's module is slow. A subclass may compute something else, and so
# is left to SGLang.
DELTA_LAYERS = {
    "sglang.srt.models.qwen3_5.Qwen3_5GatedDeltaNet": LayerClass(_qwen3_5),
    "sglang.srt.models.qwen3_next.Qwen3GatedDeltaNet": LayerClass(_qwen3_next),
    "sglang.srt.models.kimi_linear.KimiDeltaAttention": LayerClass(
        _kimi, norm="o_norm", out_proj="o_proj", batch_position=1
    ),
}


def class_name(layer: object) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"
