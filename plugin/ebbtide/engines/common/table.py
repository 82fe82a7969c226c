"""The start-up table: what serves each part of a model."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ebbtide import __version__
from ebbtide.engines.common.settings import SWITCHED_OFF

NO_KERNEL = "ebbtide doesn't serve it"
DEFERRAL_PART = "deferred state writes"
SHORT_PREFILLS = "short prefills stay on {}'s kernel"
REPLACES = "replaces {}"


class Part(NamedTuple):
    name: str
    served_by: str
    why_not_ours: str = ""
    detail: str = ""
    switch: str | None = None  # its setting, which is also its name in `require`


def part_of(
    fallback: str, name: str, switch: str | None, why_not: str | None, detail: str = ""
) -> Part:
    """The row of a part that is ours, or with a reason is served by `fallback`."""
    if why_not:
        return Part(name, fallback, why_not, switch=switch)
    return Part(name, "ebbtide", detail=detail, switch=switch)


def deferral_part(why_off: str | None, detail: str = "") -> Part:
    return part_of("off", DEFERRAL_PART, "deferred_state", why_off, detail)


def log_table(logger: logging.Logger, layers: Mapping[Part, int]) -> None:
    if not layers:
        return
    rows = [("part", "layers", "served by", "")]
    rows += [(p.name, str(n), p.served_by, p.why_not_ours or p.detail) for p, n in layers.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    loss = _what_is_lost(layers)
    title = f"ebbtide {__version__}: {loss}" if loss else f"ebbtide {__version__}"
    logger.log(logging.WARNING if loss else logging.INFO, "%s", "\n  ".join([title, *lines]))


def _what_is_lost(parts: Collection[Part]) -> str | None:
    if all(part.why_not_ours for part in parts):
        return "it serves no part of this model"
    reasons = [p.why_not_ours for p in parts if p.name == DEFERRAL_PART and p.why_not_ours]
    if any(not reason.startswith(SWITCHED_OFF) for reason in reasons):
        return "deferred state writes are off, and with them most of the gain"
    return None


def require(switches: Iterable[str], parts: Collection[Part]) -> None:
    """Stops start-up unless each of these parts is ours, in every layer that has it."""
    problems = []
    for switch in switches:
        reasons = [part.why_not_ours for part in parts if part.switch == switch]
        if reason := next(filter(None, reasons or ["no layer has that part"]), None):
            problems.append(f"{switch} is required, but isn't ebbtide's: {reason}")
    if problems:
        raise RuntimeError("ebbtide: " + ". ".join(problems))
