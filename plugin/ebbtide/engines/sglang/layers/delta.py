"""SGLang's GDN and KDA backends, with our decode, verify and prefill."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor

from ebbtide.engines.common.layers import GDN, KDA, Family
from ebbtide.engines.common.rules import FallbackReasons
from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.api import get_attn_backend
from ebbtide.engines.sglang.layers.delta_verify import EbbtideGDNKernel, EbbtideKDAKernel, gates
from ebbtide.engines.sglang.layers.families import DELTA_LAYERS, LayerClass, class_name, heads_of
from ebbtide.engines.sglang.layers.prompts import route_prompts
from ebbtide.engines.sglang.state_log.pool_log import NULL_SLOT, LastingLog, log_for, log_of
from ebbtide.ops.delta import deferred_delta_step, fused_delta_step, prefill_delta_rule

ROW_ALIGNMENT = 16  # in bytes, for the chunked prefill
# The states of a layer's batch from which bytes decide a step's time, on a GPU that we haven't
# timed. At twice an H200's 4.2 TB/s, they take as long as our step's fixed 5 microseconds.
DECIDING_BYTES = 40 << 20


def adopt(layer: torch.nn.Module) -> None:
    """Makes the layer's decode and verify one launch between its projections."""
    layer_class = DELTA_LAYERS[class_name(layer)]
    setattr(layer, layer_class.method, partial(_forward, layer, layer_class))


def _forward(layer: Any, layer_class: LayerClass, *args: Any, **kwargs: Any) -> Tensor:
    position = layer_class.batch_position
    batch = kwargs["forward_batch"] if "forward_batch" in kwargs else args[position]
    backend = getattr(get_attn_backend(), "linear_attn_backend", None)
    if not isinstance(backend, DeltaBackend) or not backend.takes_step(batch):
        if isinstance(backend, DeltaBackend) and batch.forward_mode.is_decode():
            backend.prepare_stock_decode(layer.attn, batch)
        return getattr(type(layer), layer_class.method)(layer, *args, **kwargs)
    inputs = layer_class.project(layer, args[0] if args else kwargs["hidden_states"], batch)
    out = backend.step(layer.attn, batch, inputs, getattr(layer, layer_class.norm))
    return getattr(layer, layer_class.out_proj)(out)[0] if layer_class.out_proj else out


def _with_aligned_rows(gate: Tensor) -> Tensor:
    """Without aligned rows of KDA's gate, prefill goes token by token.

    Ling packs the gate behind one beta for each head, so few heads leave it unaligned.
    """
    if gate.data_ptr() % ROW_ALIGNMENT or gate.stride(1) * gate.itemsize % ROW_ALIGNMENT:
        return gate.clone(memory_format=torch.contiguous_format)
    return gate


class DeltaBackend:
    """A mixin, which goes before SGLang's backend among a class's bases."""

    family: Family
    verify_kernel: Callable[[], object]
    # From SGLang's backend.
    forward_metadata: api.ForwardMetadata
    state_pool: api.MambaPool
    state_layer: Callable[..., api.KVLayer]
    state_layer_cache: Callable[..., api.MambaPool.State]
    _track_mamba_state_decode: Callable[..., None]

    def __init__(
        self, runner: api.ModelRunner, reasons: FallbackReasons, keeps_decode: bool
    ) -> None:
        """`keeps_decode` leaves small batches to the decode kernel that SGLang chose."""
        self._keeps_decode = keeps_decode
        self._serves_verify, self._serves_prefill = not reasons.verify, not reasons.prefill
        self._prompts: dict[str, Any] | None = None  # the op's routing, in a batch that it takes
        self._stock().__init__(runner)
        states = self.state_pool.mamba_cache.temporal
        self.least_decodes = -(-DECIDING_BYTES // states[0, 0].nbytes) if keeps_decode else 0

    def _stock(self) -> Any:
        """SGLang's backend, which a type checker can't see from here."""
        return super()

    def _create_kernel_dispatcher(self, backends: Any) -> object:
        """Asks for Triton wherever we replace a kernel, since SGLang compiles any other here."""
        triton = api.LinearAttnKernelBackend.TRITON
        if self._serves_verify:  # SGLang's verify kernel may be its decode kernel
            decode = backends.decode if self._keeps_decode else triton
            backends = msgspec.structs.replace(backends, decode=decode, verify=triton)
        if self._serves_prefill and backends.verify.is_triton():
            backends = msgspec.structs.replace(backends, prefill=triton)
        dispatcher = self._stock()._create_kernel_dispatcher(backends)
        if self._serves_verify:
            dispatcher.verify_kernel = self.verify_kernel()
        return dispatcher

    def supports_prefill_graph_extend(self) -> bool:
        """A graph's padding sequences would keep our prefill from cutting a prompt in segments."""
        return not self._serves_prefill and self._stock().supports_prefill_graph_extend()

    def init_forward_metadata(self, forward_batch: api.ForwardBatch) -> None:
        self._stock().init_forward_metadata(forward_batch)
        self._prompts = None
        if self._takes_prompts(forward_batch):
            self._prompts = route_prompts(self.forward_metadata, forward_batch)

    def forward_extend(
        self,
        layer: api.RadixLinearAttention,
        forward_batch: api.ForwardBatch,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        **extras: Any,
    ) -> Tensor:
        if log_for(self.state_pool, forward_batch):
            raise RuntimeError("ebbtide: a verify missed its layer's step; turn deferred_state off")
        if self._prompts is None or not self._takes_prompts(forward_batch):
            return self._stock().forward_extend(layer, forward_batch, mixed_qkv, a, b, **extras)
        q, k, v = heads_of(layer).qkv(mixed_qkv)
        a = _with_aligned_rows(a) if self.family == KDA else a
        # SGLang cuts any padding off before it offers an output.
        out = extras.get("linear_attn_output")
        out = v.new_empty((1, *v.shape)) if out is None else out
        prefill_delta_rule(q, k, v, out=out[0], **self._arguments(layer, a, b), **self._prompts)
        out[0, int(self.forward_metadata.logical_num_tokens) :].zero_()
        return out

    def takes_step(self, forward_batch: api.ForwardBatch) -> bool:
        """Takes even a verify without a log if the batch is empty, since SGLang's would fail."""
        mode = forward_batch.forward_mode
        if mode.is_target_verify():
            return bool(log_for(self.state_pool, forward_batch)) or not forward_batch.batch_size
        return mode.is_decode() and not 0 < forward_batch.batch_size < self.least_decodes

    def prepare_stock_decode(self, core: api.RadixLinearAttention, batch: api.ForwardBatch) -> None:
        """SGLang's kernel needs exact states. A graph replays this, whatever batch came before."""
        log = log_of(self.state_pool)
        if isinstance(log, LastingLog) and self.state_layer(core.layer_id).view_layer_id == 0:
            slots = self.forward_metadata.mamba_cache_indices
            log.flush(batch.req_pool_indices[: len(slots)], slots)

    def step(
        self,
        core: api.RadixLinearAttention,
        forward_batch: api.ForwardBatch,
        inputs: tuple[Tensor, ...],
        norm: api.GatedNorm,
    ) -> Tensor:
        """The conv, the recurrence and the norm. `inputs` are q, k, v, a, b and z."""
        if not forward_batch.batch_size:
            return torch.zeros_like(inputs[2]).flatten(1)
        metadata, log = self.forward_metadata, log_for(self.state_pool, forward_batch)
        slots = metadata.mamba_cache_indices
        if log:
            layer = self.state_layer(core.layer_id).view_layer_id
            tokens, routing = log.route(layer, forward_batch, slots, len(inputs[0]))
            out = self._run(deferred_delta_step, core, inputs, norm, tokens, routing)
        else:
            routing = {"slots": slots.int()}
            out = self._run(fused_delta_step, core, inputs, norm, len(slots), routing)
        if forward_batch.forward_mode.is_decode():
            cache = self.state_layer_cache(core.layer_id)
            self._track_mamba_state_decode(
                forward_batch, cache.conv[0], cache.temporal, slots, core.layer_id
            )
            if isinstance(log, LastingLog):
                mask = forward_batch.mamba_track_mask
                log.end_decode(routing, mask, metadata.mamba_track_indices)
        return out

    def _run(
        self,
        op: Callable[..., Tensor],
        core: api.RadixLinearAttention,
        inputs: tuple[Tensor, ...],
        norm: api.GatedNorm,
        tokens: int,
        routing: dict[str, Any],
    ) -> Tensor:
        out = inputs[2].new_empty(inputs[2].shape)
        q, k, v, a, b, z = (x[:tokens] for x in inputs)
        op(
            *(q, k, v),
            **self._arguments(core, a, b) | routing,
            z=z,
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            gate="sigmoid" if norm.activation == "sigmoid" else "silu",
            out=out[:tokens],
        )
        out[tokens:].zero_()  # padding for other ranks' tokens
        return out.flatten(1)

    def _arguments(self, core: api.RadixLinearAttention, a: Tensor, b: Tensor) -> dict[str, Any]:
        """The pools, the conv and the gates."""
        cache = self.state_layer_cache(core.layer_id)
        is_kda = self.family == KDA  # whose conv histories have their channels last
        channels = core.head_k_dim if is_kda else None
        return gates(a, b, core.A_log, core.dt_bias, channels) | {
            "lower_bound": core.lower_bound,
            "state": cache.temporal,
            "conv_state": cache.conv[0].mT if is_kda else cache.conv[0],
            "conv_weight": core.conv_weights,
            "conv_bias": core.bias,
            "null_slot": NULL_SLOT,
        }

    def _takes_prompts(self, forward_batch: api.ForwardBatch) -> bool:
        mode = forward_batch.logical_forward_mode
        return self._serves_prefill and mode.is_extend_without_speculative()


class EbbtideGDNBackend(DeltaBackend, api.GDNAttnBackend):
    family, verify_kernel = GDN, EbbtideGDNKernel


class EbbtideKDABackend(DeltaBackend, api.KDAAttnBackend):
    family, verify_kernel = KDA, EbbtideKDAKernel

    @staticmethod
    def _can_fuse_accept_state(verify_backend: api.LinearAttnKernelBackend) -> bool:
        """With that, SGLang would leave the commit to FlashInfer's verify, which we replace."""
        return False
