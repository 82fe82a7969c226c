"""Decides whether a server verifies on the log, and commits each verify that did."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from ebbtide.engines.common.layers import RecurrentLayer
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.state_log.cache import LoggedCache
from ebbtide.ops.log import MAX_ENTRIES


def adopt(
    runner: api.ModelRunner,
    pool: api.MambaPool,
    layers: Sequence[RecurrentLayer],
    settings: Settings,
) -> str | None:
    """Gives the pool a log, or returns why not. Our deferred step must fit all of `layers`."""
    if reason := _fallback_reason(runner, pool, layers, settings):
        return reason
    LoggedCache.take_over(pool, layers[0].heads.key_heads, layers[0].family.has_channel_gate)
    return None


def draft_shape_obstacle() -> str | None:
    """Our verify needs each request's drafts to be a chain, and all chains to be equally long."""
    if (api.get_spec().speculative_eagle_topk or 1) > 1:
        return "the drafts are a tree"
    return "verify is ragged" if api.ragged_verify_compact_enabled() else None


def _fallback_reason(
    runner: api.ModelRunner,
    pool: api.MambaPool,
    layers: Sequence[RecurrentLayer],
    settings: Settings,
) -> str | None:
    options, cache = api.get_exec(), pool.mamba_cache
    if not isinstance(cache, api.MambaPool.SpeculativeState) or runner.is_draft_worker:
        return "in SGLang, only verify uses the log"
    if problem := settings.fallback_reason("deferred_state") or draft_shape_obstacle():
        return problem
    if type(pool) is not api.MambaPool or api.envs.SGLANG_ENABLE_PP_SPEC.get():
        return "unified memory or pipeline stages choose the rows for drafts"
    if options.kernel.enable_nvidia_megakernel or options.overlap.enable_two_batch_overlap:
        return "a megakernel or two-batch overlap is on"
    if options.graph.enable_torch_compile:  # it would see two overlapping views of the histories
        return "--enable-torch-compile is on"
    if cache.intermediate_ssm is None and cache.intermediate_ssm_u is None:
        return "this server doesn't verify"
    shapes = {layer.heads for layer in layers}
    if len(shapes) > 1 or len(layers) != len(cache.temporal) or len(cache.conv) > 1:
        return "the pool's layers aren't all alike"
    if (tokens := cache.intermediate_conv_window[0].shape[2]) > MAX_ENTRIES:
        return f"{tokens} tokens a step are more than {MAX_ENTRIES}"
    return None


def wrap_commit(
    stock: Callable[..., None],
    cache: api.MambaPool.State,
    slots: Tensor,
    last: Tensor,
    track_slots: Tensor | None,
    tracked: Tensor | None,
    **options: object,
) -> None:
    """Folds the log into the states. SGLang's own commit still moves the conv's histories."""
    if isinstance(cache, LoggedCache):
        cache.commit(slots, last, track_slots, tracked)
        options["skip_ssm"] = True
    stock(cache, slots, last, track_slots, tracked, **options)
