"""Fills in the options that our attention needs, where the user and the model leave them open."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ebbtide.engines.common.attention import head_size_limit
from ebbtide.engines.sglang import api, logger
from ebbtide.engines.sglang.selection import BACKEND_NAME, PHASE_FIELDS, settings_of
from ebbtide.ops.attention import PREFILL_PAGE_MULTIPLE

# The size that our kernels are timed at. The radix cache keeps recurrent states no closer together.
PAGE_SIZE = 64


def wrap_choose_backend(arguments: api.ServerArgs, stock: Callable[[api.ServerArgs], None]) -> None:
    """At this step, the model's own defaults and its cache strategy are settled."""
    may_serve = _may_serve(arguments)
    if may_serve and _loses_flash_attention(api.resolved_view(arguments)):
        api.declare_resolution(arguments, BACKEND_NAME, attention_backend="fa3")
    stock(arguments)
    given, model = api.resolved_view(arguments), api.model_config_of(arguments)
    if may_serve and _needs_pages(given, model) and _allows_pages(given, model):
        api.declare_resolution(arguments, BACKEND_NAME, page_size=PAGE_SIZE)
        logger.info("ebbtide: using --page-size %d, for its FP8 attention", PAGE_SIZE)


def _may_serve(arguments: api.ServerArgs) -> bool:
    settings, given = settings_of(arguments), api.resolved_view(arguments)
    return bool(
        settings
        and settings.fp8_attention
        and given.kv_cache_dtype == "fp8_e4m3"
        and not given.enable_mis
        and api.get_platform().is_hopper_with_cuda_12_3
        and api.model_config_of(arguments).dtype == torch.bfloat16
        and not api.use_mla_backend(arguments)
        and not api.is_qwen_qsa(api.model_config_of(arguments).hf_config)  # a sparse attention
    )


def _loses_flash_attention(given: api.ServerArgs) -> bool:
    """SGLang passes over FlashAttention-3, which ours runs beside, for drafts on large pages."""
    return (
        given.speculative_eagle_topk == 1
        and not _has_ngram_drafts(given)
        and (given.page_size or 1) % PREFILL_PAGE_MULTIPLE == 0
        and not any(getattr(given, field) for field in ("attention_backend", *PHASE_FIELDS))
    )


def _needs_pages(given: api.ServerArgs, model: api.ModelConfig) -> bool:
    """Whether only SGLang's default, of one token a page, would limit our attention."""
    return (
        given.page_size is None
        and api.attention_backends_of(given) == ("fa3", "fa3")
        and not head_size_limit(model.head_dim, model.v_head_dim)
        and model.is_generation
        and not (model.is_encoder_decoder or given.dllm_algorithm)
        and not given.enable_deterministic_inference
        and not (given.enable_prefill_cp or given.attn_cp_size > 1 or given.dcp_size > 1)
        and not _may_draft_trees(given, model)
    )


def _allows_pages(given: api.ServerArgs, model: api.ModelConfig) -> bool:
    """Whether a server that starts with pages of one token also starts with ours."""
    if given.disaggregation_mode != "null":  # the other server's pages must match
        return False
    if model.is_hybrid_swa or (model.sliding_window_size or 0) > 0:  # some need pages of one token
        return False
    if given.uses_mamba_radix_cache and (
        not api.mamba_extra_buffer_of(given) or given.mamba_track_interval % PAGE_SIZE
    ):
        return False
    state_chunk: int = getattr(model.hf_config, "mamba_chunk_size", PAGE_SIZE)
    prefill_chunk = max(given.chunked_prefill_size, 0) // max(given.attn_dp_size, 1)
    is_nested = state_chunk % PAGE_SIZE == 0 or PAGE_SIZE % state_chunk == 0
    return is_nested and prefill_chunk % PAGE_SIZE == 0


def _may_draft_trees(given: api.ServerArgs, model: api.ModelConfig) -> bool:
    """SGLang settles the breadth later. It defaults to a tree only for some plain transformers."""
    if not given.speculative_algorithm:
        return False
    if _has_ngram_drafts(given):
        return given.speculative_ngram_max_bfs_breadth > 1
    if given.speculative_eagle_topk is None:
        return not api.mambaish_config(model)
    return given.speculative_eagle_topk > 1


def _has_ngram_drafts(given: api.ServerArgs) -> bool:
    """Their breadth later overwrites `speculative_eagle_topk`."""
    return (given.speculative_algorithm or "").upper() == "NGRAM"
