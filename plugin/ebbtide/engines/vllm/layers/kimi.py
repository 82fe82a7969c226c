"""What the KDA layers of Kimi-Linear and Kimi-K3 share."""

from typing import TYPE_CHECKING

from torch import Tensor

from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.layers.delta import Projections
from ebbtide.engines.vllm.layers.delta_batch import Prefills
from ebbtide.engines.vllm.layers.kda import KdaLayer

if TYPE_CHECKING:
    from ebbtide.engines.vllm.api import KimiGatedDeltaNetAttention as _Stock
else:
    _Stock = object  # A subclass names vLLM's layer, so that the other model isn't imported.


class KimiLayer(KdaLayer, _Stock):
    """Replaces what lies between vLLM's projections, which is a break in its piecewise graphs."""

    def _conv_weight(self) -> Tensor:
        return self.conv1d.weight

    def _lower_bound(self) -> float | None:
        return self.gate_lower_bound

    @api.eager_break_during_capture
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        if self.fallback_reasons.step:
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)
        else:
            self._serve((mixed_qkv, g1[0], beta[0], g2), core_attn_out[0])

    def _stock_metadata(self, rows: Prefills) -> "api.GDNAttentionMetadata":
        return rows.with_conv_schedule

    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills | None) -> None:
        qkv, g, beta, z = inputs
        with self._with_metadata(rows and self._stock_metadata(rows)):
            super()._forward(qkv, g[None], z, beta[None], out[None])
