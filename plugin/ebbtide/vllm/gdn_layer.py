"""Qwen's GDN layer, on our kernels."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import (
    QuantizedActivation,
    get_input_quant_key,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    _BA_PROJ_OVERLAP_MAX_TOKENS,
    QwenGatedDeltaNetAttention,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm
from vllm.utils.multi_stream_utils import execute_in_parallel
from vllm.utils.torch_utils import _encode_layer_name

from ebbtide.adapters.projections import Heads
from ebbtide.adapters.rules import why_not_fused
from ebbtide.ops.delta_batch import Packed, Weights
from ebbtide.vllm import contract
from ebbtide.vllm.delta_layer import DeltaLayer, Projections, run_on
from ebbtide.vllm.gdn_batch import Prefills

FP8 = torch.float8_e4m3fn


class EbbtideGatedDeltaNet(QwenGatedDeltaNetAttention, DeltaLayer):
    """Runs inside vLLM's packed core op, which is a graph split point and includes the norm."""

    _next_warm_up = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._choose_kernels("gdn_prefill")

    @cached_property
    def heads(self) -> Heads:
        counts = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        return Heads(*counts, self.head_k_dim, self.head_v_dim)

    def _why_unfit(self) -> str | None:
        attributes = contract.GDN_LAYER_ATTRIBUTES.split()
        attributes += ["_ba_events"] if getattr(self, "_ba_stream", None) else []
        lacking = contract.VLLM.why_lacking(self, "QwenGatedDeltaNetAttention", attributes)
        return lacking or why_not_fused(self.conv_kernel_size, self.activation, self.num_spec)

    def forward_cuda(
        self, hidden_states: Tensor, qkvz_input: QuantizedActivation | None = None
    ) -> Tensor:
        if self.why_stock:
            return super().forward_cuda(hidden_states, qkvz_input)
        qkvz, ba = self._project(hidden_states, qkvz_input)

        # Where vLLM's norm would quantise for out_proj, ours does.
        quantise = (
            self._fused_gdn_gated_rms_norm is not None
            and get_input_quant_key(self.out_proj) == kFp8StaticTensorSym
        )
        shape = (qkvz.shape[0], self.num_v_heads // self.tp_size, self.head_v_dim)
        out = qkvz.new_empty(shape, dtype=FP8 if quantise else qkvz.dtype)
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(
            qkvz, ba, out, _encode_layer_name(self.prefix)
        )
        out = out.flatten(1)
        if quantise:
            scale = self.out_proj.input_scale
            out = QuantizedActivation(out, scale, qkvz.dtype, out.shape, kFp8StaticTensorSym)
        return self.out_proj(out)[0]

    def _project(self, hidden: Tensor, quantised: QuantizedActivation | None) -> list[Tensor]:
        """qkvz and ba, side by side in the cases where vLLM overlaps them."""

        def project_qkvz() -> Tensor:
            return self.in_proj_qkvz(hidden if quantised is None else quantised)[0]

        def project_ba() -> Tensor:
            return self.in_proj_ba(hidden)[0]

        if (
            self._ba_stream is None
            or hidden.shape[0] > _BA_PROJ_OVERLAP_MAX_TOKENS
            or not torch.cuda.is_current_stream_capturing()
        ):
            return [project_qkvz(), project_ba()]
        fork, *joins = self._ba_events
        qkvz, others = execute_in_parallel(
            project_qkvz, [project_ba], fork, joins, [self._ba_stream], enable=True
        )
        return [qkvz, *others]

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None:
        if not self.why_stock:
            self._serve((mixed_qkvz, ba), core_attn_out)
        elif getattr(self, "gqa_interleaved_layout", False):
            # vLLM's version can't read interleaved projections. A compile cache that was filled
            # while we served the layer may still send them here.
            batch = self._batch()
            everything = Prefills(slice(batch and batch.num_actual_tokens), batch)
            run_on(everything, self._stock_prefill, (mixed_qkvz, ba), core_attn_out)
        else:
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)

    def _packed(self, inputs: Projections) -> Packed:
        qkvz, ba = inputs
        if ba.shape[1] == 2 * self.heads.value_heads:
            return Packed(qkvz, ba, interleaved=self.gqa_interleaved_layout)
        b, a = self.split_ba(ba)  # it has every rank's heads
        return Packed(qkvz, a, b)

    def _weights(self, out: Tensor) -> Weights:
        conv, norm = self.conv1d, self.norm
        return Weights(
            key_heads=self.heads.key_heads,
            conv_weight=conv.weight,
            conv_bias=conv.bias,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            lower_bound=None,
            beta_scale=self.beta_scale,
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            sigmoid_gate=norm.activation == "sigmoid",
            out_scale=self._out_scale(out),
        )

    def _out_scale(self, out: Tensor) -> Tensor | None:
        return self.out_proj.input_scale if out.dtype == FP8 else None

    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills) -> None:
        qkvz, ba = inputs
        if self.gqa_interleaved_layout:
            *parts, a, b, z = (x.flatten(1) for x in self.heads.interleaved(qkvz, ba))
            qkv = torch.cat(parts, 1)
        else:
            qkv, z = qkvz.tensor_split((-out.shape[1] * self.head_v_dim,), 1)
            b, a = self.split_ba(ba)
        core = qkvz.new_empty(out.shape) if out.dtype == FP8 else out
        with self._as_the_batch(rows.scheduled):  # without metadata, it compiles its kernels
            self._forward_core(qkv, b, a, core)
        if rows.metadata is None:  # a profile run, in which nothing has written `core`
            core.zero_()
            # The norm compiles a variant for each range of token counts.
            while (count := self._next_warm_up) < len(out):
                self._stock_norm(core[:count], z[:count], out[:count])
                self._next_warm_up *= 2
        self._stock_norm(core, z, out)

    def _stock_norm(self, core: Tensor, z: Tensor, out: Tensor) -> None:
        norm = self.norm
        fused_gdn_gated_rms_norm(
            *(core.flatten(1), z, norm.weight, out.flatten(1), norm.eps, *out.shape[1:]),
            norm_before_gate=True,
            activation=norm.activation,
            scale=self._out_scale(out),
        )
