"""SGLang's GDN and KDA backends, with our decode, verify and prefill."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import torch
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.linear.utils import LinearAttnKernelBackend
from torch import Tensor

from ebbtide.engines.common.projections import Heads
from ebbtide.engines.sglang.delta_verify import EbbtideGDNKernel, EbbtideKDAKernel, gates
from ebbtide.engines.sglang.verify_log import NULL_SLOT, LoggedCache
from ebbtide.ops.delta import deferred_delta_step, fused_delta_step, prefill_delta_rule


class Choice(NamedTuple):
    label: str
    why_stock: str | None  # for decode, and with it all else
    why_stock_verify: str | None
    why_stock_prefill: str | None
    why_no_log: str | None = None


def heads_of(core: Any) -> Heads:
    """Of a RadixLinearAttention."""
    return Heads(core.num_k_heads, core.num_v_heads, core.head_k_dim, core.head_v_dim)


class DeltaBackend:
    """Goes before SGLang's backend among a class's bases."""

    verify_kernel: Callable[[], Any]
    has_channel_gate: bool  # such a family's conv histories have their channels last
    # From SGLang's backend.
    forward_metadata: Any
    state_pool: Any
    state_layer: Callable[[int], Any]
    state_layer_cache: Callable[[int], Any]
    _track_mamba_state_decode: Callable[..., None]

    def __init__(self, runner: Any, choice: Choice) -> None:
        self.ebbtide_choice = choice
        self._prompts: dict[str, Any] | None = None  # the op's routing, in a batch that it takes
        self._stock().__init__(runner)

    def _stock(self) -> Any:
        """SGLang's backend, which a type checker can't see from here."""
        return super()

    def _create_kernel_dispatcher(self, backends: Any) -> Any:
        """A kernel that we replace becomes Triton's, since the others are compiled ahead."""
        choice, triton = self.ebbtide_choice, LinearAttnKernelBackend.TRITON
        if not choice.why_stock_verify:  # SGLang's verify kernel may be its decode kernel
            backends = msgspec.structs.replace(backends, decode=triton, verify=triton)
        if not choice.why_stock_prefill and backends.verify.is_triton():
            backends = msgspec.structs.replace(backends, prefill=triton)
        dispatcher = self._stock()._create_kernel_dispatcher(backends)
        if not choice.why_stock_verify:
            dispatcher.verify_kernel = self.verify_kernel()
        return dispatcher

    def supports_prefill_graph_extend(self) -> bool:
        """A graph pads the batch with sequences, which would hide how few heads it has."""
        return (
            bool(self.ebbtide_choice.why_stock_prefill)
            and self._stock().supports_prefill_graph_extend()
        )

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._stock().init_forward_metadata(forward_batch)
        self._prompts = None
        if self._takes_prompts(forward_batch):
            self._prompts = self._route_prompts(forward_batch)

    def forward_extend(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **extras: Any
    ) -> Tensor:
        if self._verifies_on_log(forward_batch):
            raise RuntimeError("ebbtide: a verify missed its layer's step; turn deferred_state off")
        if self._prompts is None or not self._takes_prompts(forward_batch):
            return self._stock().forward_extend(layer, forward_batch, mixed_qkv, a, b, **extras)
        q, k, v = heads_of(layer).qkv(mixed_qkv)
        # SGLang cuts any padding off before it offers an output.
        out = extras.get("linear_attn_output")
        out = v.new_empty((1, *v.shape)) if out is None else out
        prefill_delta_rule(q, k, v, out=out[0], **self._arguments(layer, a, b), **self._prompts)
        out[0, int(self.forward_metadata.logical_num_tokens) :].zero_()
        return out

    def takes_step(self, forward_batch: Any) -> bool:
        """SGLang's own verify can't take an idle rank's batch, which has no request."""
        mode = forward_batch.forward_mode
        if mode.is_target_verify():
            return (
                isinstance(self.state_pool.mamba_cache, LoggedCache) or not forward_batch.batch_size
            )
        return bool(mode.is_decode())

    def step(self, core: Any, forward_batch: Any, inputs: tuple[Tensor, ...], norm: Any) -> Tensor:
        """The conv, the recurrence and the norm. `inputs` are q, k, v, a, b and z."""
        if not forward_batch.batch_size:
            return torch.zeros_like(inputs[2]).flatten(1)
        slots = self.forward_metadata.mamba_cache_indices
        if self._verifies_on_log(forward_batch):
            layer = self.state_layer(core.layer_id).view_layer_id
            each = forward_batch.spec_info.draft_token_num
            tokens, routing = self.state_pool.mamba_cache.step(layer, slots, len(inputs[0]), each)
            return self._run(deferred_delta_step, core, inputs, norm, tokens, routing)
        out = self._run(fused_delta_step, core, inputs, norm, len(slots), {"slots": slots.int()})
        cache = self.state_layer_cache(core.layer_id)
        self._track_mamba_state_decode(
            forward_batch, cache.conv[0], cache.temporal, slots, core.layer_id
        )
        return out

    def _run(
        self,
        op: Callable[..., Tensor],
        core: Any,
        inputs: tuple[Tensor, ...],
        norm: Any,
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

    def _verifies_on_log(self, forward_batch: Any) -> bool:
        is_verify = forward_batch.forward_mode.is_target_verify()
        return is_verify and isinstance(self.state_pool.mamba_cache, LoggedCache)

    def _arguments(self, core: Any, a: Tensor, b: Tensor) -> dict[str, Any]:
        """The pools, the conv and the gates."""
        cache = self.state_layer_cache(core.layer_id)
        channels = core.head_k_dim if self.has_channel_gate else None
        return gates(a, b, core.A_log, core.dt_bias, channels) | {
            "lower_bound": core.lower_bound,
            "state": cache.temporal,
            "conv_state": cache.conv[0].mT if self.has_channel_gate else cache.conv[0],
            "conv_weight": core.conv_weights,
            "conv_bias": core.bias,
            "null_slot": NULL_SLOT,
        }

    def _takes_prompts(self, forward_batch: Any) -> bool:
        mode = forward_batch.logical_forward_mode
        return not self.ebbtide_choice.why_stock_prefill and mode.is_extend_without_speculative()

    def _route_prompts(self, forward_batch: Any) -> dict[str, Any]:
        batch = self.forward_metadata
        each = {
            "slots": batch.mamba_cache_indices.int(),
            "has_initial_state": forward_batch.extend_prefix_lens > 0,
        }
        if batch.has_mamba_track_mask:  # the states that the radix cache will keep
            offsets = forward_batch.mamba_track_aligned_lens() * forward_batch.mamba_track_mask
            each["checkpoint_offsets"] = offsets.int()
            each["checkpoint_slots"] = batch.mamba_track_indices.int()
        requests = len(batch.query_start_loc) - 1
        routing = {name: values[:requests] for name, values in each.items()}
        return routing | {"cu_seqlens": batch.query_start_loc}


class EbbtideGDNBackend(DeltaBackend, GDNAttnBackend):
    verify_kernel = EbbtideGDNKernel
    has_channel_gate = False


class EbbtideKDABackend(DeltaBackend, KDAAttnBackend):
    verify_kernel = EbbtideKDAKernel
    has_channel_gate = True
