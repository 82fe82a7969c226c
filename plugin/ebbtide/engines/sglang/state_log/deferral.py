"""Decides whether a server has a log and how long that lasts, and gives it to the pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ebbtide.engines.common.layers import RecurrentLayer
from ebbtide.engines.common.rules import split_reason
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.state_log.cache import LoggedCache
from ebbtide.engines.sglang.state_log.pool_log import POOL_LOG, LastingLog, VerifyLog, log_of
from ebbtide.ops.log import MAX_ENTRIES, StateLog


def adopt(
    runner: api.ModelRunner,
    pool: api.MambaPool,
    layers: Sequence[RecurrentLayer],
    settings: Settings,
) -> str | None:
    """Gives the pool a log, or returns why not. Our deferred step must fit all of `layers`."""
    sizes = len(pool.mamba_cache.temporal), len(pool.mamba_cache.conv)
    if reason := fallback_reason(runner, layers, settings, *sizes):
        return reason
    if type(pool) is not api.MambaPool:
        return f"the pool is {type(pool).__name__}"
    if not log_of(pool):  # another of the runner's backends may have made it
        setattr(pool, POOL_LOG, _make_log(runner, pool, layers[0], settings))
    return None


def fallback_reason(
    runner: api.ModelRunner,
    layers: Sequence[RecurrentLayer],
    settings: Settings,
    pool_layers: int,
    convs: int,
) -> str | None:
    """It needs no pool, only how many layers that has, and how many conv histories in each."""
    options, role = api.get_exec(), api.get_disagg()
    if runner.is_draft_worker:
        return "it is the draft model"
    if problem := settings.fallback_reason("deferred_state") or draft_shape_obstacle():
        return problem
    if role.disaggregation_mode == "prefill" and not role.enable_pd_role_switch:
        return "a prefill server doesn't decode"
    if api.get_memory().enable_unified_memory:
        return "unified memory moves the states"
    if api.get_parallel().pp_size > 1 or api.envs.SGLANG_ENABLE_PP_SPEC.get():
        return "pipeline stages must size their pools alike"
    if options.kernel.enable_nvidia_megakernel or options.overlap.enable_two_batch_overlap:
        return "a megakernel or two-batch overlap is on"
    if options.graph.enable_torch_compile:  # it would see two overlapping views of the histories
        return "--enable-torch-compile is on"
    if len({layer.heads for layer in layers}) > 1 or len(layers) != pool_layers or convs > 1:
        return "the pool's layers aren't all alike"
    if (tokens := verify_tokens()) > MAX_ENTRIES:
        return f"{tokens} tokens a step are more than {MAX_ENTRIES}"
    return None if tokens else lasting_obstacle()


def lasting_obstacle() -> str | None:
    """What reads a request's own slot between steps, at a point where we don't flush its log."""
    if api.get_serving().enable_streaming_session:
        return "streaming sessions keep a request's state between turns"
    if api.get_exec().moe.enable_paged_experts:
        return "paged experts may run a step twice"
    if api.get_memory().enable_lmcache or api.get_memory().radix_cache_backend:
        return "the prefix cache isn't SGLang's default one"
    return None


def draft_shape_obstacle() -> str | None:
    """Our verify needs each request's drafts to be a chain, and all chains to be equally long."""
    if (api.get_spec().speculative_eagle_topk or 1) > 1:
        return "the drafts are a tree"
    return "verify is ragged" if api.ragged_verify_compact_enabled() else None


def verify_tokens() -> int:
    """The most that a request has in a verify, or 0 without drafts."""
    has_drafts = api.get_spec().speculative_algorithm
    return (api.max_speculative_num_draft_tokens() or 0) if has_drafts else 0


def capacity() -> int:
    return verify_tokens() if lasting_obstacle() else MAX_ENTRIES


def split_obstacle() -> str | None:
    return "each commit writes them" if lasting_obstacle() else None


def allocate(layer: RecurrentLayer, settings: Settings, **sizes: Any) -> StateLog:
    """A log for layers like this one. `sizes` are the other arguments of `StateLog.allocate`."""
    return StateLog.allocate(
        **layer.heads._asdict(),
        capacity=capacity(),
        channel_decay=layer.family.has_channel_gate,
        split=not (split_reason(layer, settings) or split_obstacle()),
        **sizes,
    )


def detail() -> str:
    """What the start-up table says of a log."""
    if reason := lasting_obstacle():
        return f"only until each verify's commit, since {reason}"
    return f"a log of {MAX_ENTRIES} tokens" + (", with no snapshots" if verify_tokens() else "")


def _make_log(
    runner: api.ModelRunner, pool: api.MambaPool, layer: RecurrentLayer, settings: Settings
) -> VerifyLog:
    states, scratch = pool.mamba_cache.temporal, None
    rows = len(runner.req_to_token_pool.req_to_token)
    if isinstance(pool.mamba_cache, api.MambaPool.SpeculativeState):
        channels_last = layer.family.has_channel_gate
        pool.mamba_cache, scratch = LoggedCache.without_snapshots(
            pool.mamba_cache, rows, channels_last
        )
        pool._intermediate_conv_window_phys = [scratch]  # frees any windows that were replaced
    entries = allocate(layer, settings, layers=len(states), rows=rows, device=states.device)
    log = (VerifyLog if lasting_obstacle() else LastingLog)(states, entries, scratch)
    if isinstance(pool.mamba_cache, LoggedCache):
        pool.mamba_cache.log = log
    return log
