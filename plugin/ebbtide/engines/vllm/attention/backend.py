"""vLLM's FlashAttention backend with our kernels.

The cache, its writes and the metadata are vLLM's. That includes FlashAttention-3's schedule, which
must be made for every batch, since a CUDA graph that captured its kernel replays it for any.
"""

import numpy as np
import torch
from torch import Tensor

from ebbtide import paged_attention
from ebbtide.engines.common.attention import is_short_prefill
from ebbtide.engines.vllm.api import (
    Attention,
    CommonAttentionMetadata,
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
    QuantFP8,
)
from ebbtide.engines.vllm.attention.batches import LONG_PREFILL_RULES, LONG_QUERY, Batches

FLOAT8 = torch.float8_e4m3fn
LENGTHS = "ebbtide_lengths"  # the attribute of a batch's metadata, if it has a long query


def adopt(layer: Attention, batches: Batches) -> None:
    layer.attn_backend = EbbtideAttentionBackend
    impl = layer.impl
    impl.__class__ = EbbtideAttentionImpl
    assert isinstance(impl, EbbtideAttentionImpl)
    impl.batches, impl.query_quant = batches, None
    if batches.takes_unquantised_queries:
        impl.query_quant, layer.query_quant = layer.query_quant, None


class EbbtideAttentionImpl(FlashAttentionImpl):
    batches: Batches
    query_quant: QuantFP8 | None  # the layer's quantiser, which we apply only to vLLM's batches

    def forward(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FlashAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        batch = attn_metadata  # None in a profile run
        quantises_output = output_scale is not None or output_block_scale is not None
        if batch is None or quantises_output or not self._serves(batch):
            if self.query_quant is not None and query.dtype != FLOAT8:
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
            causal=bool(batch.causal),
            window=reach + 1 if reach >= 0 else None,
            softcap=self.logits_soft_cap or None,
            sinks=self.sinks,
            out=output,
        )

    def _serves(self, batch: FlashAttentionMetadata) -> bool:
        if isinstance(batch.causal, Tensor):
            return False
        if self.batches is Batches.LONG_PREFILLS:
            if not (batch.causal and hasattr(batch, LENGTHS)):
                return False
            queries, keys = getattr(batch, LENGTHS)
            rule = LONG_PREFILL_RULES[self.head_size]
            return rule.favours_us(queries, keys, self.num_heads, self.num_kv_heads)
        pairs = batch.num_actual_tokens * batch.max_seq_len
        return self.batches is Batches.ALL or not is_short_prefill(
            batch.max_query_len, pairs, self.head_size, self.num_queries_per_kv
        )


class EbbtideMetadataBuilder(FlashAttentionMetadataBuilder):
    """Keeps the host's lengths of a batch, which vLLM's metadata doesn't."""

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FlashAttentionMetadata:
        common = common_attn_metadata
        batch = super().build(common_prefix_len, common, fast_build)
        if common.max_query_len >= LONG_QUERY and common.seq_lens_cpu_upper_bound is not None:
            queries = np.diff(common.query_start_loc_cpu.numpy()).astype(np.int64)
            keys = common.seq_lens_cpu_upper_bound.numpy()[: len(queries)].astype(np.int64)
            setattr(batch, LENGTHS, (queries[: len(keys)], keys))
        return batch


class EbbtideAttentionBackend(FlashAttentionBackend):
    """Keeps the name FLASH_ATTN, by which vLLM knows its cache layout."""

    @staticmethod
    def get_builder_cls() -> type[EbbtideMetadataBuilder]:
        return EbbtideMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type[EbbtideAttentionImpl]:
        return EbbtideAttentionImpl

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False
