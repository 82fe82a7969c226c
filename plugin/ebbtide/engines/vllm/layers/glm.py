"""GLM-5.3-Flash's KDA layer, on our kernels."""

from torch import Tensor

from ebbtide.engines.vllm.api import Glm5NextLinearAttention, eager_break_during_capture
from ebbtide.engines.vllm.layers.delta import Projections
from ebbtide.engines.vllm.layers.delta_batch import Prefills
from ebbtide.engines.vllm.layers.kda import KdaLayer


class EbbtideGlmLinearAttention(KdaLayer, Glm5NextLinearAttention):
    def _conv_weight(self) -> Tensor:
        return self.conv1d.weight

    def _lower_bound(self) -> float | None:
        return self.kda_lower_bound

    @property
    def _norm_in_forward(self) -> bool:
        """Our kernels include the norm. With this set, so does vLLM's prefill."""
        return not self.fallback_reasons.step or super()._norm_in_forward

    @eager_break_during_capture
    def _forward(
        self, qkv_proj_states: Tensor, g1: Tensor, beta: Tensor, core_attn_out: Tensor, g2: Tensor
    ) -> None:
        if self.fallback_reasons.step:
            super()._forward(qkv_proj_states, g1, beta, core_attn_out, g2)
        else:
            self._serve((qkv_proj_states, g1[0], beta[0], g2), core_attn_out[0])

    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills | None) -> None:
        qkv, g, beta, z = inputs
        with self._with_metadata(rows and rows.with_conv_schedule):
            super()._forward(qkv, g[None], beta[None], out[None], z)
