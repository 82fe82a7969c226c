"""Decides, as vLLM builds each attention layer, which of its batches ebbtide serves."""

from __future__ import annotations

from collections.abc import Callable

from ebbtide.engines.common.attention import gpu_limit, head_size_limit
from ebbtide.engines.common.rules import NO_KERNEL
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import Part
from ebbtide.engines.vllm import api, versions
from ebbtide.engines.vllm.attention.batches import Batches, beside_flash_attention_4
from ebbtide.engines.vllm.selection import fallback_reason, settings_of

PART, SWITCH = "attention", "fp8_attention"
CHOICE = "ebbtide_choice"  # the attribute of a layer that holds its `Batches`, or why it has none
FLOAT8_CACHES = ("fp8", "fp8_e4m3")


def wrap_init(
    stock: Callable[..., None], layer: api.Attention, *args: object, **kwargs: object
) -> None:
    """After `Attention.__init__`, vLLM has picked its backend and nothing is traced yet."""
    stock(layer, *args, **kwargs)
    config = api.get_current_vllm_config()
    settings = settings_of(config)
    if settings is None:
        return
    choice = (
        fallback_reason(settings, SWITCH)
        or _layer_limit(layer, config)
        or _choose(layer, config, settings)
    )
    setattr(layer, CHOICE, choice)
    if isinstance(choice, Batches):
        from ebbtide.engines.vllm.attention.backend import adopt

        adopt(layer, choice, _step_tokens(config))


def changes_trace(layer: object) -> bool:
    choice: object = getattr(layer, CHOICE, None)
    return isinstance(choice, Batches) and choice.takes_unquantised_queries


def describe(layer: api.AttentionLayerBase, settings: Settings) -> Part:
    """The layer's row of the start-up table. Other classes, such as MLA's, are never ours."""
    choice: Batches | str = getattr(layer, CHOICE, fallback_reason(settings, SWITCH) or NO_KERNEL)
    if isinstance(choice, Batches):
        return Part(PART, "ebbtide", detail=choice.value, switch=SWITCH)
    return Part(PART, f"vLLM ({layer.get_attn_backend().get_name()})", choice, switch=SWITCH)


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


def _choose(layer: api.Attention, config: api.VllmConfig, settings: Settings) -> Batches | str:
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
    if settings.short_prefill_attention or impl.vllm_flash_attn_version == 3:
        return Batches.ALL
    if impl.sliding_window[0] >= 0 or impl.sinks is not None:
        return "a window or sinks haven't been timed against FlashAttention-4"
    group, graphs = impl.num_queries_per_kv, config.compilation_config.cudagraph_mode
    batches = beside_flash_attention_4(_step_tokens(config), group, layer.head_size)
    if batches is Batches.PREFILLS and graphs.mixed_mode() == api.CUDAGraphMode.FULL:
        return "cudagraph_mode=FULL replays steps in prefills' graphs, and ours may be slower"
    return batches


def _step_tokens(config: api.VllmConfig) -> int:
    return 1 + versions.verified_drafts(config)
