"""Takes each engine core's start-up tables to the API server, whose process has the metrics."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence

from ebbtide.engines.common.metrics import LogSize, Origin, publish_log_size, publish_table
from ebbtide.engines.common.table import Part
from ebbtide.engines.vllm import api, logger
from ebbtide.engines.vllm.selection import is_selected

UTILITY = "ebbtide_stages"  # a client can call any of an engine core's attributes, by its name
Stage = tuple[Mapping[Part, int], LogSize]


def offer(engine: api.EngineCore, stages: Sequence[Stage]) -> None:
    text = json.dumps([(list(table.items()), size) for table, size in stages])
    setattr(engine, UTILITY, lambda: text)


async def wrap_supported_tasks(
    stock: Callable[..., Awaitable[object]], client: api.AsyncMPClient
) -> object:
    """A server asks this once, when its engine cores have started."""
    if is_selected(client.vllm_config):
        for rank, core in zip(client.engine_ranks_managed, client.core_engines, strict=True):
            try:
                text = await client._call_utility_async(UTILITY, engine=core)
            except Exception as error:  # vLLM gives a failed call no type of its own.
                logger.warning(
                    "ebbtide: engine %d has no table, and so no metrics: %s", rank, error
                )
            else:
                _publish(str(client.vllm_config.model_config.served_model_name), rank, str(text))
    return await stock(client)


def _publish(model: str, rank: int, text: str) -> None:
    for stage, (rows, size) in enumerate(json.loads(text)):
        origin = Origin(model, rank, stage)
        publish_table(origin, {Part(*fields): count for fields, count in rows})
        publish_log_size(origin, LogSize(*size))
