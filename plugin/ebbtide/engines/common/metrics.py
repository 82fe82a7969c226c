"""The start-up table as Prometheus gauges, in the registry that the engine's /metrics serves."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ebbtide.engines.common.table import Part

if TYPE_CHECKING:
    from prometheus_client import Gauge


class Origin(NamedTuple):
    """The labels that tell a server's tables apart."""

    model_name: str
    engine: int  # the data-parallel rank
    stage: int  # of the pipeline


class LogSize(NamedTuple):
    """The log in each of a stage's GPUs. Zeros mean that there is none."""

    bytes: int = 0
    requests: int = 0
    tokens: int = 0


LOG_HELP = {
    "bytes": "The state log's memory on each GPU.",
    "requests": "How many requests the state log has rows for.",
    "tokens": "How many tokens a request's row of the state log holds.",
}


def publish_table(origin: Origin, layers: Mapping[Part, int]) -> None:
    description = "How many layers have this part, by what serves it and why that isn't ebbtide."
    gauge = _gauge("layers", description, ("part", "setting", "served_by", "reason"))
    for part in layers:
        labels = part.name, part.switch or "", part.served_by, part.fallback_reason
        # Rows may differ only in their details, which aren't labels.
        alike = (n for x, n in layers.items() if x._replace(detail=part.detail) == part)
        gauge.labels(*origin, *labels).set(sum(alike))


def publish_log_size(origin: Origin, size: LogSize) -> None:
    for unit, value in size._asdict().items():
        _gauge(f"log_{unit}", LOG_HELP[unit]).labels(*origin).set(value)


@cache
def _gauge(name: str, description: str, labels: tuple[str, ...] = ()) -> Gauge:
    # On import, the library chooses how processes share values, so the engine must set that first.
    from prometheus_client import Gauge

    names = (*Origin._fields, *labels)
    return Gauge(f"ebbtide:{name}", description, names, multiprocess_mode="mostrecent")
