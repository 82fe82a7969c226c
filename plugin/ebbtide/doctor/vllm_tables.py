"""Takes the built stages through the adapter's decisions, as the engine core would."""

import logging
from collections.abc import Callable
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm.v1.engine import core
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.worker_base import WorkerBase

from ebbtide.doctor.records import StageTable
from ebbtide.doctor.vllm_stage import Stage
from ebbtide.engines.vllm import rounding, startup
from ebbtide.engines.vllm.state_log import deferral
from ebbtide.engines.vllm.state_log.plan import LogPlan

# Free memory is known only at start-up, so the log is planned at its largest.
AMPLE_BYTES = 1 << 50


def tables(stages: list[Stage]) -> list[StageTable]:
    def on_each(work: Callable[[Any], Any]) -> list[Any]:
        results = []
        for stage in stages:
            with stage.as_current():
                results.append(work(stage))
        return results

    def cache_needs(stage: Stage) -> Any:
        return get_kv_cache_layer_configs(stage.vllm_config)

    config = stages[0].vllm_config
    engine: Any = SimpleNamespace(model_executor=SimpleNamespace(collective_rpc=on_each))
    rounding.check(engine, config)

    if block_size := core.resolve_mamba_block_size(config, on_each(cache_needs)):
        on_each(lambda stage: WorkerBase.set_mamba_block_size(stage, block_size))
    layers, layouts = on_each(cache_needs), on_each(WorkerBase.get_supported_kv_cache_layouts)
    core.resolve_kv_cache_layout(config, layouts, [x for own in layers for x in own.values()])
    groups = core.get_global_kv_cache_groups(config, layers)

    memory = [config.cache_config.kv_cache_memory_bytes or AMPLE_BYTES] * len(stages)
    reports = on_each(deferral.row_bytes_or_reason)
    is_mixed = any(on_each(deferral.has_unlogged_layers))
    decision, *_ = deferral.decide(config, layers, memory, groups, reports, is_mixed)
    return on_each(lambda stage: _finish(stage, decision))


def _finish(worker: Any, decision: LogPlan | str) -> StageTable:
    """A logger of our own keeps the table's text, whatever vLLM's logging level is."""
    logger, kept = logging.Logger(__name__), BufferingHandler(capacity=1000)
    logger.addHandler(kept)
    with mock.patch.object(startup, "logger", logger):
        layers = startup.finish(worker, decision)
    return StageTable(layers, "\n".join(record.getMessage() for record in kept.buffer))
