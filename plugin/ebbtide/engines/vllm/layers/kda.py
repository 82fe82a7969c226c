"""Kimi-Linear's KDA layer, on our kernels."""

import torch
from torch import Tensor

from ebbtide.engines.common.layers import KDA, RecurrentLayer
from ebbtide.engines.common.projections import Heads
from ebbtide.engines.vllm.api import KimiGatedDeltaNetAttention, eager_break_during_capture
from ebbtide.engines.vllm.layers.delta import DeltaLayer, Projections
from ebbtide.engines.vllm.layers.delta_batch import Prefills
from ebbtide.ops.delta_batch import Packed, Weights


class EbbtideKimiDeltaAttention(KimiGatedDeltaNetAttention, DeltaLayer):
    """Replaces what lies between vLLM's projections, which is a break in its piecewise graphs."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._choose_kernels()

    def _describe(self, dtype: torch.dtype) -> RecurrentLayer:
        return RecurrentLayer(
            family=KDA,
            heads=Heads(self.local_num_heads, self.local_num_heads, self.head_dim, self.head_dim),
            dtype=dtype,
            pool_dtypes=self.get_state_dtype(),
            conv_width=self.conv_size,
            conv_activation="silu",  # whatever the model's activation is
            drafts=self.num_spec,
        )

    @eager_break_during_capture
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        if self.fallback_reasons.step:
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)
        else:
            self._serve((mixed_qkv, g1[0], beta[0], g2), core_attn_out[0])

    def _packed(self, inputs: Projections) -> Packed:
        qkv, g, beta, z = inputs
        return Packed(qkv, g, beta, z)

    def _weights(self, out: Tensor) -> Weights:
        conv, norm = self.conv1d, self.o_norm
        return Weights(
            key_heads=self.local_num_heads,
            conv_weight=conv.weight,
            conv_bias=conv.bias,
            A_log=self.A_log,
            dt_bias=self.dt_bias.view(-1, self.head_dim),
            lower_bound=self.gate_lower_bound,
            beta_scale=1.0,
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            sigmoid_gate=norm.activation == "sigmoid",
            out_scale=None,
        )

    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills | None) -> None:
        qkv, g, beta, z = inputs
        with self._with_metadata(rows and rows.with_conv_schedule):
            super()._forward(qkv, g[None], z, beta[None], out[None])
