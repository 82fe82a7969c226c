"""SGLang's FlashAttention backend with our kernels. The cache and the metadata are SGLang's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ebbtide.engines.common.attention import head_size_limit
from ebbtide.engines.sglang import api
from ebbtide.ops.attention import (
    MAX_DECODE_TOKENS,
    PREFILL_PAGE_MULTIPLE,
    AttentionPlan,
    max_decode_tokens,
    paged_attention,
)


def layer_limit(layer: api.RadixAttention) -> str | None:
    if layer.attn_type.value != "decoder" or layer.is_cross_attention or layer.use_irope:
        return "the layer isn't a decoder's plain self-attention"
    return head_size_limit(layer.head_dim, layer.v_head_dim)


class EbbtideAttentionBackend(api.FlashAttentionBackend):
    _serving = False  # whether the forward call that is under way runs on our kernel
    _plan: AttentionPlan | None = None
    _last_call: tuple[api.FlashAttentionMetadata | None, int] = None, 0  # with its layer's id

    def forward_decode(self, *args: Any, **extras: Any) -> Tensor:
        self._choose(*args, **extras)
        return super().forward_decode(*args, **extras)

    def forward_extend(self, *args: Any, **extras: Any) -> Tensor:
        self._choose(*args, **extras)
        return super().forward_extend(*args, **extras)

    def _choose(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: api.RadixAttention,
        forward_batch: api.ForwardBatch,
        save_kv_cache: bool = True,
        *unusual: Any,
        sinks: Tensor | None = None,
        **extras: Any,
    ) -> None:
        batch = self.forward_metadata
        self._renew_plan(batch, layer)
        self._serving = (
            all(x is None or x is False for x in (*unusual, *extras.values()))
            and batch.image_token_ranges is None
            and not layer_limit(layer)
            and self._is_faster(batch, layer)
        )

    def _renew_plan(self, batch: api.FlashAttentionMetadata, layer: api.RadixAttention) -> None:
        """Graphs reuse their metadata, so a pass also ends where the layers start again."""
        if batch.max_seq_len_q <= MAX_DECODE_TOKENS:  # so that a compiled step sees no plan
            self._plan, self._last_call = None, (None, 0)
            return
        last_batch, last_layer = self._last_call
        if batch is not last_batch or layer.layer_id <= last_layer:
            self._plan = AttentionPlan()
        self._last_call = batch, layer.layer_id

    def _is_faster(self, batch: api.FlashAttentionMetadata, layer: api.RadixAttention) -> bool:
        """The prefill kernel needs TMA, which can't read small pages."""
        if self.page_size % PREFILL_PAGE_MULTIPLE == 0:
            return True
        most = max_decode_tokens(layer.tp_q_head_num // layer.tp_k_head_num)
        return batch.max_seq_len_q <= most

    def prepare_paged_mha_query(self, q: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Our kernels take 16-bit queries, so SGLang quantises an empty slice of them."""
        if not self._serving:
            return super().prepare_paged_mha_query(q, *args, **kwargs)
        return q, *super().prepare_paged_mha_query(q[:0], *args, **kwargs)[1:]

    def flash_attn_with_kvcache(self, *args: Any, **call: Any) -> Tensor:
        if not self._serving:
            return super().flash_attn_with_kvcache(*args, **call)
        if not call["cache_seqlens"].shape[0]:  # an idle rank, whose scales are empty too
            return torch.zeros_like(call["q"]) if call.get("out") is None else call["out"].zero_()
        reach = call["window_size"][0]
        # The scales are one value, expanded to each request and head.
        k_scale, v_scale = (call.get(name) for name in ("k_descale", "v_descale"))
        return paged_attention(
            *(call[name] for name in ("q", "k_cache", "v_cache", "page_table", "cache_seqlens")),
            cu_seqlens=call["cu_seqlens_q"],
            max_query_len=call["max_seqlen_q"],
            scale=call["softmax_scale"],
            k_scale=None if k_scale is None else k_scale[0],
            v_scale=None if v_scale is None else v_scale[0],
            causal=call["causal"],
            window=reach + 1 if reach >= 0 else None,
            softcap=call["softcap"] or None,
            sinks=call.get("sinks"),
            plan=self._plan,
            out=call.get("out"),
        )
