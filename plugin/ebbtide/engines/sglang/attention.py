"""SGLang's FlashAttention backend with our kernels. The cache, its writes and the metadata stay."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import Tensor

from ebbtide.engines.common.rules import (
    is_short_prefill,
    why_no_attention_heads,
    why_no_attention_on_this_gpu,
)
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import SHORT_PREFILLS
from ebbtide.engines.sglang.selection import current_settings
from ebbtide.ops.attention import (
    PREFILL_PAGE_MULTIPLE,
    max_decode_tokens,
    paged_attention,
)

FLOAT8 = torch.float8_e4m3fn


def creating(initialise: Callable[..., None], backend: Any, *args: Any, **kwargs: Any) -> None:
    initialise(backend, *args, **kwargs)
    if (settings := current_settings()) and not _why_stock(backend, settings):
        backend.__class__ = EbbtideAttentionBackend
        backend.serves_short_prefill = settings.short_prefill_attention


def describe(backend: Any, layer: Any, settings: Settings) -> tuple[str | None, str]:
    """Why SGLang's kernel runs the layer, or else which of its batches."""
    backend = getattr(backend, "decode_backend", backend)  # where each phase has its own
    if not isinstance(backend, EbbtideAttentionBackend):
        return _why_stock(backend, settings), ""
    detail = SHORT_PREFILLS.format("SGLang")
    if backend.page_size % PREFILL_PAGE_MULTIPLE:
        needs = f"needs a --page-size that is a multiple of {PREFILL_PAGE_MULTIPLE}"
        if not backend.serves_small_pages(layer):
            return _why_unfit(layer) or needs, ""
        detail = f"prefill {needs}"
    elif backend.serves_short_prefill:
        detail = ""
    return _why_unfit(layer), detail


def _why_stock(backend: Any, settings: Settings) -> str | None:
    if problem := settings.why_off("fp8_attention"):
        return problem
    if getattr(backend, "kv_cache_dtype", FLOAT8) != FLOAT8:
        return "needs --kv-cache-dtype fp8_e4m3"
    if type(backend) is not FlashAttentionBackend or backend.fa_impl_ver != 3:
        return f"SGLang's backend is {type(backend).__name__}, not plain FlashAttention-3"
    if backend.use_mla or backend.kv_cache_is_mxfp8 or backend.fa_skip_kv_cache:
        return "the cache isn't a plain one of keys and values"
    if backend.topk > 1:
        return "the drafts are a tree"
    if get_parallel().attn_cp_size > 1:
        return "context parallelism is on"
    if get_exec().deterministic.enable_deterministic_inference:
        return "deterministic inference is on"
    return why_no_attention_on_this_gpu()


def _why_unfit(layer: Any) -> str | None:
    if layer.attn_type.value != "decoder" or layer.is_cross_attention or layer.use_irope:
        return "the layer isn't a decoder's plain self-attention"
    return why_no_attention_heads(layer.head_dim, layer.v_head_dim)


class EbbtideAttentionBackend(FlashAttentionBackend):
    serves_short_prefill: bool
    _serving = False  # the call of forward_decode or forward_extend that is under way

    def forward_decode(self, *args: Any, **extras: Any) -> Any:
        self._choose(*args, **extras)
        return super().forward_decode(*args, **extras)

    def forward_extend(self, *args: Any, **extras: Any) -> Any:
        self._choose(*args, **extras)
        return super().forward_extend(*args, **extras)

    def _choose(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *unusual: Any,
        sinks: Tensor | None = None,
        **extras: Any,
    ) -> None:
        batch = self.forward_metadata
        self._serving = (
            all(x is None or x is False for x in (*unusual, *extras.values()))
            and batch.image_token_ranges is None
            and not _why_unfit(layer)
            and self._is_faster(len(q), batch, layer, forward_batch.forward_mode)
        )

    def serves_small_pages(self, layer: Any) -> bool:
        """They can't be read by TMA, and then our decode is the faster at head size 256 alone."""
        return layer.head_dim == 256 or self.serves_short_prefill

    def _is_faster(self, tokens: int, batch: Any, layer: Any, mode: Any) -> bool:
        longest, group = batch.max_seq_len_q, layer.tp_q_head_num // layer.tp_k_head_num
        if self.page_size % PREFILL_PAGE_MULTIPLE:
            return self.serves_small_pages(layer) and longest <= max_decode_tokens(group)
        # A CUDA graph of drafts is captured without their lengths, and serves any.
        has_drafts = mode.is_target_verify() or mode.is_draft_extend_v2()
        work = tokens * (self.max_kv_len if has_drafts else batch.max_seq_len_k)
        return self.serves_short_prefill or not is_short_prefill(
            longest, work, layer.head_dim, group
        )

    def prepare_paged_mha_query(self, q: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Our kernels take 16-bit queries, so SGLang is given none to quantise."""
        if not self._serving:
            return super().prepare_paged_mha_query(q, *args, **kwargs)
        return q, *super().prepare_paged_mha_query(q[:0], *args, **kwargs)[1:]

    def flash_attn_with_kvcache(self, *args: Any, **call: Any) -> Any:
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
            out=call.get("out"),
        )
