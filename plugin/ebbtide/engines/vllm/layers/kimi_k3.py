"""Kimi-K3's KDA layer, on our kernels."""

import copy

from ebbtide.engines.vllm.api import (
    AttentionBackend,
    GDNAttentionBackend,
    GDNAttentionMetadata,
    KimiK3DeltaAttention,
    KimiK3KDAMetadata,
    VllmConfig,
)
from ebbtide.engines.vllm.layers.delta_batch import Prefills
from ebbtide.engines.vllm.layers.kimi import KimiLayer


class EbbtideKimiK3DeltaAttention(KimiLayer, KimiK3DeltaAttention):
    def _step_fallback_reason(self, config: VllmConfig) -> str | None:
        if config.kernel_config.monokernel:
            return "specialized decode needs Kimi-K3's own metadata"
        return super()._step_fallback_reason(config)

    def get_attn_backend(self) -> type[AttentionBackend]:
        """Kimi-K3's own metadata doesn't say which rows verify, so our steps take GDN's."""
        takes_gdns = not (self.fallback_reasons.step or self.is_deferred)
        return GDNAttentionBackend if takes_gdns else super().get_attn_backend()

    def _stock_metadata(self, rows: Prefills) -> GDNAttentionMetadata:
        batch = copy.copy(rows.with_conv_schedule)
        batch.__class__ = KimiK3KDAMetadata  # whose defaults suit a batch of prompts alone
        return batch
