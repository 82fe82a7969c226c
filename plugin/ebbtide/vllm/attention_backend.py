"""vLLM's FlashAttention backend with our kernels.

The cache, its writes and the metadata stay. That includes FlashAttention-3's schedule, which must
be made for every batch, since a CUDA graph that captured its kernel replays it for any.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl

from ebbtide import paged_attention
from ebbtide.adapters.rules import is_short_prefill
from ebbtide.settings import Settings

FLOAT8 = torch.float8_e4m3fn


def adopt(layer: Any, settings: Settings, graphs: CUDAGraphMode) -> None:
    layer.attn_backend = EbbtideAttentionBackend
    layer.impl.__class__ = EbbtideAttentionImpl
    # A graph for mixed batches replays decodes too. FlashAttention-3 isn't safe there: it lays out
    # the schedule for a batch of single tokens differently from the one that its graph reads.
    layer.impl.serves_short_prefill = (
        settings.short_prefill_attention or graphs.mixed_mode() == CUDAGraphMode.FULL
    )
    layer.impl.query_quant, layer.query_quant = layer.query_quant, None  # we take 16-bit queries


class EbbtideAttentionImpl(FlashAttentionImpl):
    serves_short_prefill: bool
    query_quant: Any  # None if the model quantises its queries

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        batch = attn_metadata  # None in a profiling run
        if output_scale is not None or output_block_scale is not None or not self._serves(batch):
            if query.dtype != FLOAT8:
                quantised, _ = self.query_quant.forward_cuda(query.flatten(1), layer._q_scale)
                query = quantised.view(query.shape)
            return super().forward(
                layer, query, key, value, kv_cache, batch, output, output_scale, output_block_scale
            )

        k_cache, v_cache = kv_cache.view(FLOAT8).transpose(1, 2).chunk(2, dim=-1)
        reach = self.sliding_window[0]
        return paged_attention(
            *(query, k_cache, v_cache, batch.block_table, batch.seq_lens),
            cu_seqlens=batch.query_start_loc,
            max_query_len=batch.max_query_len,
            scale=self.scale,
            q_scale=layer._q_scale if query.dtype == FLOAT8 else None,
            k_scale=layer._k_scale,
            v_scale=layer._v_scale,
            causal=batch.causal,
            window=reach + 1 if reach >= 0 else None,
            softcap=self.logits_soft_cap or None,
            sinks=self.sinks,
            out=output,
        )

    def _serves(self, batch: Any) -> bool:
        if batch is None or isinstance(batch.causal, Tensor):
            return False
        work = batch.num_actual_tokens * batch.max_seq_len
        return self.serves_short_prefill or not is_short_prefill(
            batch.max_query_len, work, self.head_size, self.num_queries_per_kv
        )


class EbbtideAttentionBackend(FlashAttentionBackend):
    """Keeps the name FLASH_ATTN, by which vLLM knows its cache layout."""

    @staticmethod
    def get_impl_cls() -> type[EbbtideAttentionImpl]:
        return EbbtideAttentionImpl

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False
