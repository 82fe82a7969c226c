"""Decides, as vLLM builds each attention layer, whether ebbtide serves it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ebbtide.adapters.rules import why_no_attention_heads, why_no_attention_on_this_gpu
from ebbtide.settings import Settings
from ebbtide.vllm import contract
from ebbtide.vllm.families import why_off
from ebbtide.vllm.selection import settings_of

PART = "attention"
WHY_STOCK = "_ebbtide_why_stock"  # the attribute of a layer that was considered; None if served
FLOAT8_CACHES = ("fp8", "fp8_e4m3")


def why_all_stock(settings: Settings) -> str | None:
    return why_off(settings, "fp8_attention", contract.ATTENTION_NAMES)


@contextmanager
def choosing(layer: Any, *args: object, **kwargs: object) -> Iterator[None]:
    """Surrounds `Attention.__init__`, so vLLM has picked its backend and nothing is traced yet."""
    from vllm.config import get_current_vllm_config

    yield
    config = get_current_vllm_config()
    settings = settings_of(config)
    if settings is None:
        return
    why_stock = why_all_stock(settings) or _why_stock(layer, config)
    setattr(layer, WHY_STOCK, why_stock)
    if not why_stock:
        from ebbtide.vllm.attention_backend import adopt

        adopt(layer, settings, config.compilation_config.cudagraph_mode)


def _why_stock(layer: Any, config: Any) -> str | None:
    from vllm import envs
    from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend

    if problem := contract.VLLM.why_lacking(
        layer, "Attention", contract.ATTENTION_ATTRIBUTES.split()
    ):
        return problem
    if layer.kv_cache_dtype not in FLOAT8_CACHES:
        return "needs --kv-cache-dtype fp8"
    if layer.attn_type != "decoder":
        return "the layer isn't a decoder's self-attention"
    if problem := why_no_attention_heads(layer.head_size, layer.head_size_v):
        return problem
    if config.attention_config.backend or config.attention_config.backend_per_kind:
        return "another attention backend was named"
    if problem := why_no_attention_on_this_gpu():
        return problem
    if layer.attn_backend is not FlashAttentionBackend or layer.impl.vllm_flash_attn_version != 3:
        return "vLLM didn't choose plain FlashAttention-3 for the layer"
    if layer.impl.alibi_slopes is not None:
        return "the layer has ALiBi"
    if layer.impl.dcp_world_size > 1 or layer.impl.pcp_world_size > 1:
        return "context parallelism is on"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    return None
