"""vLLM's FlashAttention backend with our kernels.

The cache, its writes and the metadata are vLLM's.
"""

import torch
from torch import Tensor

from ebbtide import AttentionPlan, paged_attention
from ebbtide.engines.vllm.api import (
    Attention,
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadata,
    QuantFP8,
    get_forward_context,
)

FLOAT8 = torch.float8_e4m3fn
PLAN = "ebbtide_plan"  # an attribute of the forward context


def adopt(layer: Attention) -> None:
    layer.attn_backend = EbbtideAttentionBackend
    impl = layer.impl
    impl.__class__ = EbbtideAttentionImpl
    assert isinstance(impl, EbbtideAttentionImpl)
    impl.query_quant, layer.query_quant = layer.query_quant, None


def plan_of_this_pass() -> AttentionPlan:
    """A drafter changes its metadata's lengths in place, but each of its passes has a context."""
    context = get_forward_context()
    plan: AttentionPlan = getattr(context, PLAN, None) or AttentionPlan()
    setattr(context, PLAN, plan)
    return plan


class EbbtideAttentionImpl(FlashAttentionImpl):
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
        if batch is None or quantises_output or isinstance(batch.causal, Tensor):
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
            max_seq_len=batch.max_seq_len,
            scale=self.scale,
            q_scale=layer._q_scale if query.dtype == FLOAT8 else None,
            k_scale=layer._k_scale,
            v_scale=layer._v_scale,
            causal=batch.causal,
            window=reach + 1 if reach >= 0 else None,
            softcap=self.logits_soft_cap or None,
            sinks=self.sinks,
            plan=plan_of_this_pass(),
            out=output,
        )


class EbbtideAttentionBackend(FlashAttentionBackend):
    """Keeps the name FLASH_ATTN, by which vLLM knows its cache layout."""

    @staticmethod
    def get_impl_cls() -> type[EbbtideAttentionImpl]:
        return EbbtideAttentionImpl

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False
