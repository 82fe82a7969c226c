"""Kimi-K3's KDA layer, on our kernels."""

import copy

from torch import Tensor

from ebbtide.engines.vllm.api import (
    AttentionBackend,
    GDNAttentionBackend,
    KimiK3DeltaAttention,
    KimiK3KDAMetadata,
    VllmConfig,
    eager_break_during_capture,
)
from ebbtide.engines.vllm.layers.delta import Projections
from ebbtide.engines.vllm.layers.delta_batch import Prefills
from ebbtide.engines.vllm.layers.kda import KdaLayer


class EbbtideKimiK3DeltaAttention(KdaLayer, KimiK3DeltaAttention):
    def _conv_weight(self) -> Tensor:
        return self.conv1d.weight

    def _lower_bound(self) -> float | None:
        return self.gate_lower_bound

    def _step_fallback_reason(self, config: VllmConfig) -> str | None:
        if config.kernel_config.monokernel:
            return "specialized decode needs Kimi-K3's own metadata"
        return super()._step_fallback_reason(config)

    def get_attn_backend(self) -> type[AttentionBackend]:
        """Kimi-K3's own metadata doesn't say which rows verify, so our steps take GDN's."""
        takes_gdns = not (self.fallback_reasons.step or self.is_deferred)
        return GDNAttentionBackend if takes_gdns else super().get_attn_backend()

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
        if batch := rows and copy.copy(rows.with_conv_schedule):
            batch.__class__ = KimiK3KDAMetadata  # whose defaults suit a batch of prompts alone
        with self._with_metadata(batch):
            super()._forward(qkv, g[None], z, beta[None], out[None])
