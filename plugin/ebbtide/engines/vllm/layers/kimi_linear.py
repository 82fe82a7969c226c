"""Kimi-Linear's KDA layer, on our kernels."""

from torch import Tensor

from ebbtide.engines.vllm.api import KimiGatedDeltaNetAttention, eager_break_during_capture
from ebbtide.engines.vllm.layers.delta import Projections
from ebbtide.engines.vllm.layers.delta_batch import Prefills
from ebbtide.engines.vllm.layers.kda import KdaLayer


class EbbtideKimiDeltaAttention(KdaLayer, KimiGatedDeltaNetAttention):
    """Replaces what lies between vLLM's projections, which is a break in its piecewise graphs."""

    def _conv_weight(self) -> Tensor:
        return self.conv1d.weight

    def _lower_bound(self) -> float | None:
        return self.gate_lower_bound

    @eager_break_during_capture
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        if self.fallback_reasons.step:
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)
        else:
            self._serve((mixed_qkv, g1[0], beta[0], g2), core_attn_out[0])

    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills | None) -> None:
        qkv, g, beta, z = inputs
        with self._with_metadata(rows and rows.with_conv_schedule):
            super()._forward(qkv, g[None], z, beta[None], out[None])
