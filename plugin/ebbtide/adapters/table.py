"""The start-up table: what serves each part of a model."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from ebbtide import __version__

NO_KERNEL = "ebbtide doesn't serve it"
DEFERRAL_PART = "deferred state writes"
SHORT_PREFILLS = "short prefills stay on {}'s kernel"


class Part(NamedTuple):
    name: str
    served_by: str
    why_not_ours: str = ""
    detail: str = ""


def log_table(logger: logging.Logger, layers: Mapping[Part, int]) -> None:
    if not layers:
        return
    rows = [("part", "layers", "served by", "")]
    rows += [(p.name, str(n), p.served_by, p.why_not_ours or p.detail) for p, n in layers.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    level = logging.INFO if any(p.served_by == "ebbtide" for p in layers) else logging.WARNING
    logger.log(level, "ebbtide %s\n  %s", __version__, "\n  ".join(lines))
