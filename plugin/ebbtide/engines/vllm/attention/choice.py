"""Decides, as vLLM builds each attention layer, whether ebbtide serves it."""

from __future__ import annotations

from collections.abc import Callable

from ebbtide.engines.common.attention import gpu_limit, head_size_limit
from ebbtide.engines.common.rules import NO_KERNEL
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import Part
from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.selection import fallback_reason, settings_of

PART, SWITCH = "attention", "fp8_attention"
REASON = "ebbtide_fallback_reason"  # an attribute of a layer, which is None if the layer is ours
FLOAT8_CACHES = ("fp8", "fp8_e4m3")
SHORTEST_WINDOW = 1024  # With a shorter one, no step is long enough to repay our schedule.


def wrap_init(
    stock: Callable[..., None], layer: api.Attention, *args: object, **kwargs: object
) -> None:
    """After `Attention.__init__`, vLLM has picked its backend and nothing is traced yet."""
    stock(layer, *args, **kwargs)
    config = api.get_current_vllm_config()
    settings = settings_of(config)
    if settings is None:
        return
    reason = (
        fallback_reason(settings, SWITCH)
        or _layer_limit(layer, config)
        or _backend_limit(layer, settings)
    )
    setattr(layer, REASON, reason)
    if reason is None:
        from ebbtide.engines.vllm.attention.backend import adopt

        adopt(layer)


def is_ours(layer: object) -> bool:
    return getattr(layer, REASON, NO_KERNEL) is None


def describe(layer: api.AttentionLayerBase, settings: Settings) -> Part:
    """The layer's row of the start-up table. Other classes, such as MLA's, are never ours."""
    if is_ours(layer):
        return Part(PART, "ebbtide", switch=SWITCH)
    reason: str = getattr(layer, REASON, fallback_reason(settings, SWITCH) or NO_KERNEL)
    return Part(PART, f"vLLM ({layer.get_attn_backend().get_name()})", reason, switch=SWITCH)


def _layer_limit(layer: api.Attention, config: api.VllmConfig) -> str | None:
    if layer.kv_cache_dtype not in FLOAT8_CACHES:
        return "needs --kv-cache-dtype fp8"
    if layer.attn_type != "decoder":
        return "the layer isn't a decoder's self-attention"
    if problem := head_size_limit(layer.head_size, layer.head_size_v):
        return problem
    if config.attention_config.backend or config.attention_config.backend_per_kind:
        return "another attention backend was named"
    if config.model_config.is_mm_prefix_lm or config.model_config.rswa_window is not None:
        return "the model has an attention mask of its own"
    return gpu_limit()


def _backend_limit(layer: api.Attention, settings: Settings) -> str | None:
    impl = layer.impl
    if layer.attn_backend is not api.FlashAttentionBackend:
        return "vLLM didn't choose plain FlashAttention for the layer"
    assert isinstance(impl, api.FlashAttentionImpl)
    if impl.alibi_slopes is not None:
        return "the layer has ALiBi"
    if impl.dcp_world_size > 1 or impl.pcp_world_size > 1:
        return "context parallelism is on"
    if impl.vllm_flash_attn_version not in (3, 4):
        return f"vLLM chose FlashAttention-{impl.vllm_flash_attn_version} for the layer"
    has_short_window = 0 <= impl.sliding_window[0] < SHORTEST_WINDOW - 1
    if (
        has_short_window
        and impl.vllm_flash_attn_version == 4
        and not settings.short_prefill_attention
    ):
        return f"FlashAttention-4 is faster with a window of under {SHORTEST_WINDOW:,} keys"
    return None
