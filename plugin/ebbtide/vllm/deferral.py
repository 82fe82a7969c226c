"""Decides, once for all workers, whether state writes are deferred and how large the log is.

The decision needs the memory that vLLM has measured, so the engine core makes it while it plans the
cache. It travels to the workers on their cache configs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ebbtide.vllm import contract, startup
from ebbtide.vllm.log_plan import Cache, LogPlan, plan_log
from ebbtide.vllm.selection import settings_of

# vLLM measures an extensible cache again after CUDA graph capture, which may cost it this much.
GRAPH_BYTES, GRAPH_SHARE = 3 << 30, 0.25


@contextmanager
def planning(engine: Any, config: Any) -> Iterator[None]:
    """Surrounds the engine core's cache set-up."""
    if settings_of(config) is None:
        yield
        return

    from vllm.v1.engine import core

    stock, decisions = core.get_kv_cache_configs, []

    def plan(config: Any, layers: list[dict[str, Any]], memory: list[int], groups: Any) -> Any:
        reports = engine.model_executor.collective_rpc(entry_bytes_or_why_not)
        configs, decision = plan_cache(stock, config, layers, memory, groups, reports)
        decisions.append(decision)
        return configs

    core.get_kv_cache_configs = plan
    try:
        yield
    except ValueError as error:
        if decisions and isinstance(log := decisions[0], LogPlan):
            error.add_note(
                f"ebbtide's state log takes {log.nbytes / 2**30:.2f} GiB of this memory; the "
                "deferred_state setting switches it off"
            )
        raise
    finally:
        core.get_kv_cache_configs = stock


def plan_cache(
    stock: Callable[..., list[Any]],
    config: Any,
    layers: list[dict[str, Any]],
    memory: list[int],
    groups: list[Any],
    reports: list[int | str],
) -> tuple[list[Any], LogPlan | str]:
    """Each worker's cache config, and the log that was set aside or why there is none."""
    decision: LogPlan | str = next((report for report in reports if isinstance(report, str)), "")
    if not decision:
        decision, memory, groups = _set_aside(
            config, layers, memory, groups, max(map(int, reports))
        )
    configs = stock(config, layers, memory, groups)
    for cache_config in configs:
        setattr(cache_config, startup.DECISION, decision)
    return configs, decision


def _set_aside(
    config: Any,
    layers: list[dict[str, Any]],
    memory: list[int],
    groups: list[Any],
    entry_bytes: int,
) -> tuple[LogPlan | str, list[int], list[Any]]:
    from vllm.v1.core.kv_cache_planning import _pool_bytes_per_block
    from vllm.v1.core.kv_cache_utils import is_mamba_group
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    recurrent = [group for group in groups if is_mamba_group(group)]
    if not recurrent:
        return "this instance keeps no recurrent state", memory, groups
    if any(layers[0][name].is_draft for group in recurrent for name in group.layer_names):
        return "the draft model has recurrent layers", memory, groups
    lean = [_without_draft_blocks(group) if is_mamba_group(group) else group for group in groups]

    block_bytes = _pool_bytes_per_block(config, lean)
    fitting, fixed = min(memory) // block_bytes, config.cache_config.num_gpu_blocks_override
    blocks = fixed or fitting
    unsure = min(GRAPH_BYTES // block_bytes, int(blocks * GRAPH_SHARE))
    has_attention = any(issubclass(group.manager_cls, FullAttentionManager) for group in groups)
    cache = Cache(
        blocks=blocks,
        block_bytes=block_bytes,
        unsure_blocks=unsure if config.cache_config.enable_extensible_kv_cache else 0,
        fewest_request_blocks=len(recurrent) + has_attention,
        longest_request_blocks=1 + sum(g.max_allocated_blocks_per_request(config) for g in lean),
        max_num_seqs=config.scheduler_config.max_num_seqs,
        unclaimed_blocks=fitting - fixed if fixed else None,
    )
    log = plan_log(cache, entry_bytes, config.num_speculative_tokens)
    if log is None:
        return "no memory is left for the log; lower max_num_seqs or max_model_len", memory, groups
    return log, [available - log.nbytes for available in memory], lean


def _without_draft_blocks(group: Any) -> Any:
    policy = group.manager_config.replace_params(num_speculative_blocks=0)
    return replace(group, manager_config=policy)


def entry_bytes_or_why_not(worker: Any) -> int | str:
    """Runs in each worker, once its model is built."""
    config = worker.vllm_config
    if why_not := why_not_configured(config) or _why_not_this_model(worker):
        return why_not
    layers = list(startup.recurrent_layers(config).values())
    one_token = layers[0].allocate_log(rows=1, capacity=1, device="meta")
    return len(layers) * one_token.nbytes


def why_not_configured(config: Any) -> str | None:
    settings, parallel = settings_of(config), config.parallel_config
    if settings is None or not settings.deferred_state:
        return "switched off by deferred_state"
    if why_not := contract.VLLM.why_missing(contract.DEFERRAL_NAMES):
        return why_not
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


def _why_not_this_model(worker: Any) -> str | None:
    layers = startup.recurrent_layers(worker.vllm_config)
    if not layers:
        return "the model has no recurrent layer"
    if stock := [layer for layer in layers.values() if getattr(layer, "why_stock", True)]:
        return f"{type(stock[0]).__name__} runs on vLLM's kernels"
    if len({(type(x), x.heads, x.get_state_dtype()) for x in layers.values()}) > 1:
        return "the recurrent layers differ in shape"
    if why_not := next(filter(None, (layer.why_not_deferred for layer in layers.values())), None):
        return why_not
    state = getattr(worker.model_runner, "model_state", None)
    if not _is_plain_hybrid(state):
        return f"the runner keeps its state in {type(state).__name__}"
    caching = worker.vllm_config.cache_config.enable_prefix_caching
    return contract.VLLM.why_lacking(
        state, "MambaHybridModelState", ["_mamba_ctx"] if caching else []
    )


def _is_plain_hybrid(state: Any) -> bool:
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    kind = type(state)
    if f"{kind.__module__}.{kind.__name__}" == contract.KIMI_MODEL_STATE:
        model = getattr(state, "language_model", None)
        return getattr(model, "specialized_decode", True) is None
    return kind is MambaHybridModelState
