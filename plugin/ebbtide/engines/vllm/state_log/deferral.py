"""Decides, once for all workers, whether state writes are deferred and how large the log is.

The decision needs the memory that vLLM has measured, so the engine core makes it while it plans the
cache, and then tells the workers.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from ebbtide.engines.common import table
from ebbtide.engines.common.metrics import LogSize
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.vllm import api, metrics, runner_states, startup, versions
from ebbtide.engines.vllm.selection import settings_of
from ebbtide.engines.vllm.state_log import connectors, sharing
from ebbtide.engines.vllm.state_log.plan import Cache, LogPlan, RowBytes, plan_log

# vLLM measures an extensible cache again after CUDA graph capture, which may cost it this much.
GRAPH_BYTES, GRAPH_SHARE = 3 << 30, 0.25


@dataclass
class _Planning:
    engine: api.EngineCore  # vLLM's planner is a plain function, which isn't given it
    decision: LogPlan | str = ""


_current_planning: ContextVar[_Planning] = ContextVar("planning")


@contextmanager
def planning(engine: api.EngineCore) -> Iterator[None]:
    """Surrounds the engine core's cache set-up."""
    current = _Planning(engine)
    token = _current_planning.set(current)
    try:
        yield
    except ValueError as error:
        if isinstance(log := current.decision, LogPlan):
            error.add_note(
                f"ebbtide's state log takes {log.nbytes / 2**30:.2f} GiB of this memory; the "
                "deferred_state setting switches it off"
            )
        raise
    finally:
        _current_planning.reset(token)


def wrap_plan_cache(
    stock: Callable[..., object],
    config: api.VllmConfig,
    layers: list[dict[str, api.KVCacheLayerConfig]],
    memory: list[int],
    groups: list[api.KVCacheGroup],
) -> object:
    """Sets the log aside, and stops start-up if a part that is required isn't ours."""
    settings = settings_of(config)
    if settings is None:
        return stock(config, layers, memory, groups)
    current = _current_planning.get()
    executor = current.engine.model_executor
    reports = executor.collective_rpc(row_bytes_or_reason)
    is_mixed = any(executor.collective_rpc(has_unlogged_layers))
    current.decision, memory, groups = decide(config, layers, memory, groups, reports, is_mixed)
    plan = stock(config, layers, memory, groups)
    tables = executor.collective_rpc(startup.finish, args=(current.decision,))
    table.require(settings.require, [part for parts in tables for part in parts])
    workers = [
        (own, _log_size(current.decision, x)) for own, x in zip(tables, reports, strict=True)
    ]
    ranks = len(workers) // config.parallel_config.pipeline_parallel_size  # in each stage
    metrics.offer(current.engine, workers[::ranks])
    return plan


def _log_size(decision: LogPlan | str, row: RowBytes | str) -> LogSize:
    if isinstance(decision, str) or isinstance(row, str) or not row.entry:
        return LogSize()
    return LogSize(decision.sized(row).nbytes, decision.rows, decision.capacity)


def decide(
    config: api.VllmConfig,
    layers: list[dict[str, api.KVCacheLayerConfig]],
    memory: list[int],
    groups: list[api.KVCacheGroup],
    reports: list[RowBytes | str],
    is_mixed: bool,
) -> tuple[LogPlan | str, list[int], list[api.KVCacheGroup]]:
    """The log or why there is none, and the memory and groups that are then left to plan with.

    A model is mixed if it has unlogged layers. vLLM gives all its layers as many draft blocks.
    """
    if reason := next((report for report in reports if isinstance(report, str)), None):
        return reason, memory, groups
    recurrent = list(filter(api.is_mamba_group, groups))
    rows = [report for report in reports if not isinstance(report, str)]
    if not recurrent or not any(row.entry for row in rows):
        return "this instance keeps no recurrent state", memory, groups
    drafters = {name for own in layers for name, layer in own.items() if layer.is_draft}
    if any(name in drafters for group in recurrent for name in group.layer_names):
        return "the draft model has recurrent layers", memory, groups
    drafts, planned = versions.verified_drafts(config), groups
    frees_blocks = drafts > 0 and not is_mixed and not connectors.needs_draft_blocks(config)
    if frees_blocks:
        planned = [_without_draft_blocks(x) if api.is_mamba_group(x) else x for x in groups]

    # Pipeline stages differ in their blocks and their entries, but have as many of each.
    block_bytes = [_block_bytes(config, planned, own) for own in layers]
    fitting = min(free // size for free, size in zip(memory, block_bytes, strict=True))
    plans = [
        plan_log(_cache(config, planned, fitting, block), row, drafts, frees_blocks)
        for block, row in zip(block_bytes, rows, strict=True)
        if row.entry
    ]
    if not all(plans):
        return "no memory is left for the log; lower max_num_seqs or max_model_len", memory, groups
    log = min(filter(None, plans), key=lambda plan: plan.capacity)
    left = [free - log.sized(row).nbytes for free, row in zip(memory, rows, strict=True)]
    return log.sized(max(rows)), left, planned


def _block_bytes(
    config: api.VllmConfig, groups: list[api.KVCacheGroup], own_layers: Container[str]
) -> int:
    """A block's size in the worker that holds these layers."""
    own_groups = [
        replace(group, kv_cache_specs=specs)
        for group in groups
        if (specs := {name: x for name, x in group.kv_cache_specs.items() if name in own_layers})
    ]
    return api._pool_bytes_per_block(config, own_groups)


def _cache(
    config: api.VllmConfig, groups: list[api.KVCacheGroup], fitting: int, block_bytes: int
) -> Cache:
    fixed = config.cache_config.num_gpu_blocks_override
    blocks = fixed or fitting
    graph_blocks = min(GRAPH_BYTES // block_bytes, int(blocks * GRAPH_SHARE))
    has_attention = any(issubclass(x.manager_cls, api.FullAttentionManager) for x in groups)
    return Cache(
        blocks=blocks,
        block_bytes=block_bytes,
        graph_blocks=graph_blocks if config.cache_config.enable_extensible_kv_cache else 0,
        fewest_request_blocks=sum(map(api.is_mamba_group, groups)) + has_attention,
        longest_request_blocks=1 + sum(g.max_allocated_blocks_per_request(config) for g in groups),
        max_num_seqs=config.scheduler_config.max_num_seqs,
        unclaimed_blocks=fitting - fixed if fixed else None,
    )


def _without_draft_blocks(group: api.KVCacheGroup) -> api.KVCacheGroup:
    policy = group.manager_config.replace_params(num_speculative_blocks=0)
    return replace(group, manager_config=policy)


def row_bytes_or_reason(worker: api.Worker) -> RowBytes | str:
    """What a request takes in this worker's log, or why the worker can't defer."""
    config, settings = worker.vllm_config, settings_of(worker.vllm_config)
    assert settings
    reason = (
        settings.fallback_reason("deferred_state")
        or _layers_fallback_reason(config, settings)
        or _config_fallback_reason(config)
        or connectors.fallback_reason(config)
        or runner_states.undeferred_reason(worker.model_runner.model_state)
    )
    return reason or sharing.log_row_bytes(config)


def has_unlogged_layers(worker: api.Worker) -> bool:
    return bool(sharing.unlogged_layers(worker.vllm_config))


def _config_fallback_reason(config: api.VllmConfig) -> str | None:
    parallel = config.parallel_config
    verifies_in_stages = parallel.pipeline_parallel_size > 1 and versions.verified_drafts(config)
    refused = {
        # Only that scheduler holds a request back until every stage knows what it accepted.
        "drafts in a pipeline need async scheduling": (
            verifies_in_stages and not config.scheduler_config.async_scheduling
        ),
        "pooling has no sampling to commit after": config.model_config.runner_type == "pooling",
        "microbatches split a step": parallel.use_ubatching,
        "prefill context parallelism splits a step": parallel.prefill_context_parallel_size > 1,
        "elastic EP workers reuse another's memory plan": parallel.enable_elastic_ep,
        "fault recovery drops paused requests": parallel.enable_fault_tolerance,
        "specialized decode has its own kernels": config.kernel_config.monokernel,
    }
    return next((reason for reason, applies in refused.items() if applies), None)


def _layers_fallback_reason(config: api.VllmConfig, settings: Settings) -> str | None:
    if sharing.logged_layers(config):
        return None
    if others := sharing.unlogged_layers(config):
        return sharing.unlogged_reason(next(iter(others.values())), settings)
    has_stages = config.parallel_config.pipeline_parallel_size > 1
    return None if has_stages else "the model has no recurrent layer"
