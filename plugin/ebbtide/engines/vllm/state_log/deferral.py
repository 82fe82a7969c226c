"""Decides, once for all workers, whether state writes are deferred and how large the log is.

The decision needs the memory that vLLM has measured, so the engine core makes it while it plans the
cache, and then tells the workers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch

from ebbtide.engines.common import table
from ebbtide.engines.common.rules import first_reason
from ebbtide.engines.vllm import api, startup, versions
from ebbtide.engines.vllm.layers.families import fallback_reasons_of, recurrent_layers
from ebbtide.engines.vllm.layers.served import ServedLayer
from ebbtide.engines.vllm.selection import settings_of
from ebbtide.engines.vllm.state_log.plan import Cache, LogPlan, plan_log

# vLLM measures an extensible cache again after CUDA graph capture, which may cost it this much.
GRAPH_BYTES, GRAPH_SHARE = 3 << 30, 0.25


@dataclass
class _Planning:
    executor: api.Executor  # vLLM's planner is a plain function, which isn't given it
    decision: LogPlan | str = ""


_current_planning: ContextVar[_Planning] = ContextVar("planning")


@contextmanager
def planning(engine: api.EngineCore) -> Iterator[None]:
    """Surrounds the engine core's cache set-up."""
    current = _Planning(engine.model_executor)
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
    reports = current.executor.collective_rpc(entry_bytes_or_reason)
    current.decision, memory, groups = decide(config, layers, memory, groups, reports)
    plan = stock(config, layers, memory, groups)
    tables = current.executor.collective_rpc(startup.finish, args=(current.decision,))
    table.require(settings.require, [part for parts in tables for part in parts])
    return plan


def decide(
    config: api.VllmConfig,
    layers: list[dict[str, api.KVCacheLayerConfig]],
    memory: list[int],
    groups: list[api.KVCacheGroup],
    reports: list[int | str],
) -> tuple[LogPlan | str, list[int], list[api.KVCacheGroup]]:
    """The log or why there is none, and the memory and groups that are then left to plan with."""
    if reason := next((report for report in reports if isinstance(report, str)), None):
        return reason, memory, groups
    recurrent = list(filter(api.is_mamba_group, groups))
    if not recurrent:
        return "this instance keeps no recurrent state", memory, groups
    if any(layers[0][name].is_draft for group in recurrent for name in group.layer_names):
        return "the draft model has recurrent layers", memory, groups
    without_drafts = [_without_draft_blocks(x) if api.is_mamba_group(x) else x for x in groups]

    block_bytes = api._pool_bytes_per_block(config, without_drafts)
    fitting, fixed = min(memory) // block_bytes, config.cache_config.num_gpu_blocks_override
    blocks = fixed or fitting
    graph_blocks = min(GRAPH_BYTES // block_bytes, int(blocks * GRAPH_SHARE))
    has_attention = any(issubclass(x.manager_cls, api.FullAttentionManager) for x in groups)
    cache = Cache(
        blocks=blocks,
        block_bytes=block_bytes,
        graph_blocks=graph_blocks if config.cache_config.enable_extensible_kv_cache else 0,
        fewest_request_blocks=len(recurrent) + has_attention,
        longest_request_blocks=1
        + sum(g.max_allocated_blocks_per_request(config) for g in without_drafts),
        max_num_seqs=config.scheduler_config.max_num_seqs,
        unclaimed_blocks=fitting - fixed if fixed else None,
    )
    log = plan_log(cache, max(map(int, reports)), versions.verified_drafts(config))
    if log is None:
        return "no memory is left for the log; lower max_num_seqs or max_model_len", memory, groups
    return log, [available - log.nbytes for available in memory], without_drafts


def _without_draft_blocks(group: api.KVCacheGroup) -> api.KVCacheGroup:
    policy = group.manager_config.replace_params(num_speculative_blocks=0)
    return replace(group, manager_config=policy)


def entry_bytes_or_reason(worker: api.Worker) -> int | str:
    """The bytes that one token takes in this worker's log, or why the worker can't defer."""
    config, settings = worker.vllm_config, settings_of(worker.vllm_config)
    assert settings
    layers = list(recurrent_layers(config).values())
    reason = (
        settings.fallback_reason("deferred_state")
        or first_reason(fallback_reasons_of(layer, settings).step for layer in layers)
        or _config_fallback_reason(config)
        or _layers_fallback_reason(layers)
        or _runner_fallback_reason(worker.model_runner.model_state)
    )
    if reason:
        return reason
    assert isinstance(layers[0], ServedLayer)
    return layers[0].allocate_log(len(layers), 1, 1, torch.device("meta")).nbytes


def _config_fallback_reason(config: api.VllmConfig) -> str | None:
    parallel = config.parallel_config
    refused = {
        "pipeline stages learn too late what was accepted": parallel.pipeline_parallel_size > 1,
        "pooling has no sampling to commit after": config.model_config.runner_type == "pooling",
        "a KV connector reads and writes live states": config.kv_transfer_config is not None,
        "microbatches split a step": parallel.use_ubatching,
        "prefill context parallelism splits a step": parallel.prefill_context_parallel_size > 1,
        "elastic EP workers reuse another's memory plan": parallel.enable_elastic_ep,
        "fault recovery drops paused requests": parallel.enable_fault_tolerance,
        "specialized decode has its own kernels": config.kernel_config.monokernel,
    }
    return next((reason for reason, applies in refused.items() if applies), None)


def _layers_fallback_reason(layers: list[api.MambaBase]) -> str | None:
    ours = [layer for layer in layers if isinstance(layer, ServedLayer)]
    if not ours:
        return "the model has no recurrent layer"
    if len({(type(x), x.heads, x.get_state_dtype()) for x in ours}) > 1:
        return "the recurrent layers differ in shape"
    return first_reason(layer.fallback_reasons.log for layer in ours)


def _runner_fallback_reason(state: object) -> str | None:
    kind = type(state)
    if kind is api.MambaHybridModelState:
        return None
    # Kimi's subclass adds only specialized decode. Testing the name first spares other models its
    # import.
    if (
        kind.__name__ == "KimiK3ModelState"
        and isinstance(state, api.KimiK3ModelState)
        and state.language_model.specialized_decode is None
    ):
        return None
    return f"the runner keeps its state in {kind.__name__}"
