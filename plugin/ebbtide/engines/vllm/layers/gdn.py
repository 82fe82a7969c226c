"""Qwen's GDN layer, on our kernels."""

import os

import torch
from torch import Tensor

from ebbtide.engines.common.layers import GDN, RecurrentLayer
from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.table import REPLACES
from ebbtide.engines.vllm.api import (
    _BA_PROJ_OVERLAP_MAX_TOKENS,
    QuantizedActivation,
    QwenGatedDeltaNetAttention,
    _encode_layer_name,
    envs,
    execute_in_parallel,
    fused_gdn_gated_rms_norm,
    get_input_quant_key,
    kFp8StaticTensorSym,
)
from ebbtide.engines.vllm.layers.delta import DeltaLayer, Projections
from ebbtide.engines.vllm.layers.delta_batch import Prefills
from ebbtide.ops.delta_batch import Packed, Weights

FP8 = torch.float8_e4m3fn


class EbbtideGatedDeltaNet(DeltaLayer, QwenGatedDeltaNetAttention):
    """Runs inside vLLM's packed core op, which is a graph split point and includes the norm."""

    _next_warm_up = 1  # the next count of tokens for which vLLM's norm has to be compiled

    def _describe(self, dtype: torch.dtype) -> RecurrentLayer:
        counts = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        return RecurrentLayer(
            family=GDN,
            heads=Heads(*counts, self.head_k_dim, self.head_v_dim),
            dtype=dtype,
            pool_dtypes=self.get_state_dtype(),
            conv_width=self.conv_kernel_size,
            conv_activation=self.activation,
            drafts=self.num_spec,
        )

    def step_detail(self) -> str:
        if "VLLM_GDN_DECODE_KERNEL" not in os.environ:
            return ""
        return REPLACES.format(f"VLLM_GDN_DECODE_KERNEL={envs.VLLM_GDN_DECODE_KERNEL}")

    def forward_cuda(
        self, hidden_states: Tensor, qkvz_input: QuantizedActivation | None = None
    ) -> Tensor:
        if self.fallback_reasons.step:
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
        if not quantise:
            return self.out_proj(out)[0]
        scale = self.out_proj.input_scale
        quantised = QuantizedActivation(out, scale, qkvz.dtype, out.shape, kFp8StaticTensorSym)
        return self.out_proj(quantised)[0]

    def _project(self, hidden: Tensor, quantised: QuantizedActivation | None) -> list[Tensor]:
        """Projects qkvz and ba, on two streams in the cases where vLLM does so."""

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
        if self.fallback_reasons.step:
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)
        else:
            self._serve((mixed_qkvz, ba), core_attn_out)

    def _packed(self, inputs: Projections) -> Packed:
        qkvz, ba = inputs
        if ba.shape[1] == 2 * self.heads.value_heads:
            return Packed(qkvz, ba, interleaved=self.gqa_interleaved_layout)
        b, a = self.split_ba(ba)  # this projection is replicated, and has every rank's heads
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

    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills | None) -> None:
        qkvz, ba = inputs
        if self.gqa_interleaved_layout:
            *parts, a, b, z = (x.flatten(1) for x in self.heads.interleaved(qkvz, ba))
            qkv = torch.cat(parts, 1)
        else:
            qkv, z = qkvz.tensor_split((-out.shape[1] * self.head_v_dim,), 1)
            b, a = self.split_ba(ba)
        core = qkvz.new_empty(out.shape) if out.dtype == FP8 else out
        with self._with_metadata(rows and rows.with_conv_schedule):  # None makes vLLM warm up
            self._forward_core(qkv, b, a, core)
        if rows is None:  # a profile run, in which nothing has written `core`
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
