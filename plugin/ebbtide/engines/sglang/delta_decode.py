"""Runs a GDN or KDA layer's decode or verify in one launch between its projections."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from ebbtide.engines.sglang.contract import SGLANG
from ebbtide.engines.sglang.delta_backend import DeltaBackend, heads_of

Inputs = tuple[Tensor, ...]  # q, k and v before the conv, the raw g and beta, and z


def _qwen3_5(layer: Any, hidden: Any) -> Inputs:
    qkvz, ba = layer._forward_input_proj(hidden)
    *qkv, z = heads_of(layer.attn).qkvz(qkvz)
    b, a = ba.chunk(2, 1)
    return *qkv, a, b, z


def _qwen3_next(layer: Any, hidden: Any) -> Inputs:
    return heads_of(layer.attn).interleaved(*layer._forward_input_proj(hidden))


def _kimi(layer: Any, hidden: Any) -> Inputs:
    project = layer.forward_qkvbfg_fused if layer.do_fuse_qkvbfg else layer.forward_qkvbfg
    packed, b, a, z = project(hidden)
    q, k, v = heads_of(layer.attn).qkv(packed)
    return q, k, v, a, b, z.view(v.shape)


class Kind(NamedTuple):
    project: Callable[[Any, Any], Inputs]
    needs: str  # the attributes that `project` reads
    norm: str = "norm"
    out_proj: str = "out_proj"
    batch_position: int = 0  # among forward's arguments after the hidden states


KINDS = {
    "sglang.srt.models.qwen3_5.Qwen3_5GatedDeltaNet": Kind(_qwen3_5, "_forward_input_proj"),
    "sglang.srt.models.qwen3_next.Qwen3GatedDeltaNet": Kind(_qwen3_next, "_forward_input_proj"),
    "sglang.srt.models.kimi_linear.KimiDeltaAttention": Kind(
        _kimi, "do_fuse_qkvbfg forward_qkvbfg", "o_norm", "o_proj", batch_position=1
    ),
}


def why_unknown(layer: Any) -> str | None:
    name = _name_of(layer)
    if name not in KINDS:
        return f"the layer is {name}"
    kind = KINDS[name]
    return SGLANG.why_lacking(layer, name, ["attn", kind.norm, kind.out_proj, *kind.needs.split()])


def adopt(layer: Any) -> None:
    layer.forward = partial(_forward, layer, KINDS[_name_of(layer)])


def _name_of(layer: Any) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"


def _forward(layer: Any, kind: Kind, hidden_states: Any, *args: Any, **kwargs: Any) -> Tensor:
    batch = kwargs["forward_batch"] if "forward_batch" in kwargs else args[kind.batch_position]
    backend = getattr(get_attn_backend(), "linear_attn_backend", None)
    if not isinstance(backend, DeltaBackend) or not backend.takes_step(batch):
        return type(layer).forward(layer, hidden_states, *args, **kwargs)
    inputs = kind.project(layer, hidden_states)
    out = backend.step(layer.attn, batch, inputs, getattr(layer, kind.norm))
    return getattr(layer, kind.out_proj)(out)[0]
