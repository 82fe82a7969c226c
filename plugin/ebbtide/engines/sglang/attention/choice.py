"""Decides, as SGLang builds a FlashAttention backend, whether ebbtide serves beside it."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ebbtide.engines.common.attention import gpu_limit
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.attention.backend import EbbtideAttentionBackend, layer_limit
from ebbtide.engines.sglang.selection import current_settings
from ebbtide.ops.attention import PREFILL_PAGE_MULTIPLE

SWITCH = "fp8_attention"
FLOAT8 = torch.float8_e4m3fn


def wrap_init(
    stock: Callable[..., None], backend: api.FlashAttentionBackend, *args: object, **kwargs: object
) -> None:
    stock(backend, *args, **kwargs)
    if (settings := current_settings()) and not _fallback_reason(backend, settings):
        backend.__class__ = EbbtideAttentionBackend


def describe(
    backend: object, layer: api.RadixAttention, settings: Settings
) -> tuple[str | None, str]:
    """Why SGLang's kernel runs the layer, if it does, and otherwise which batches are ours."""
    # Each phase may have its own backend. In FlashInfer's, this attribute is a kernel's name.
    decoder = getattr(backend, "decode_backend", backend)
    backend = backend if isinstance(decoder, str) else decoder
    if not isinstance(backend, EbbtideAttentionBackend):
        return _fallback_reason(backend, settings), ""
    if backend.page_size % PREFILL_PAGE_MULTIPLE == 0:
        return layer_limit(layer), ""
    detail = f"prefill needs a --page-size that is a multiple of {PREFILL_PAGE_MULTIPLE}"
    return layer_limit(layer), detail


def _fallback_reason(backend: object, settings: Settings) -> str | None:
    if problem := settings.fallback_reason(SWITCH):
        return problem
    if type(backend) is not api.FlashAttentionBackend or backend.fa_impl_ver != 3:
        return f"SGLang's backend is {type(backend).__name__}, not plain FlashAttention-3"
    if backend.kv_cache_dtype != FLOAT8 and not backend.use_mla:  # which no option would mend
        return "needs --kv-cache-dtype fp8_e4m3"
    if backend.use_mla or backend.kv_cache_is_mxfp8 or backend.fa_skip_kv_cache:
        return "the cache isn't a plain one of keys and values"
    if backend.topk > 1:
        return "the drafts are a tree"
    if api.get_parallel().attn_cp_size > 1:
        return "context parallelism is on"
    if api.get_exec().deterministic.enable_deterministic_inference:
        return "deterministic inference is on"
    return gpu_limit()
