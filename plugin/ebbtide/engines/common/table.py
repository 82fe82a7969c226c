"""The start-up table: what serves each part of a model."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ebbtide import __version__
from ebbtide.engines.common.layers import Family
from ebbtide.engines.common.rules import NO_KERNEL, FallbackReasons, first_reason
from ebbtide.engines.common.settings import SWITCHED_OFF

ALL_STEPS = "decode and verify"
DEFERRAL_PART = "deferred state writes"
REPLACES = "replaces {}"
STATES_SPLIT = "states split"  # It ends the detail of the deferral's row.


class Part(NamedTuple):
    name: str
    served_by: str
    fallback_reason: str = ""
    detail: str = ""
    switch: str | None = None  # its setting, which is also its name in `require`


def part_of(
    engine: str, name: str, switch: str | None, fallback_reason: str | None, detail: str = ""
) -> Part:
    """The row of a part that is ours, or that `engine` serves for the given reason."""
    if fallback_reason:
        return Part(name, engine, fallback_reason, switch=switch)
    return Part(name, "ebbtide", detail=detail, switch=switch)


def deferral_part(fallback_reason: str | None, detail: str = "") -> Part:
    return part_of("off", DEFERRAL_PART, "deferred_state", fallback_reason, detail)


def recurrent_parts(
    engine: str, family: Family, reasons: FallbackReasons, steps: Mapping[str, str], log_detail: str
) -> list[Part]:
    """A recurrent layer's rows. `steps` has a detail for "decode" and "verify", or `ALL_STEPS`."""
    of_step = {"decode": reasons.step, "verify": reasons.verify, ALL_STEPS: reasons.step}
    label, prefill = family.label, reasons.prefill if family.prefill_switch else NO_KERNEL
    split = f"states not split: {reasons.split}" if reasons.split else STATES_SPLIT
    return [
        *(
            part_of(engine, f"{label} {step}", family.step_switch, of_step[step], detail)
            for step, detail in steps.items()
        ),
        deferral_part(reasons.log, "; ".join(filter(None, (log_detail, split)))),
        part_of(engine, f"{label} prefill", family.prefill_switch, prefill),
    ]


def log_table(
    logger: logging.Logger, layers: Mapping[Part, int], may_serve_nothing: bool = False
) -> None:
    """A pipeline stage may serve nothing without a warning, if other stages have the gain."""
    if not layers:
        return
    rows = [("part", "layers", "served by", "")]
    for part, count in layers.items():
        rows.append((part.name, str(count), part.served_by, part.fallback_reason or part.detail))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    loss = None if may_serve_nothing else _lost_gain(layers)
    title = f"ebbtide {__version__}: {loss}" if loss else f"ebbtide {__version__}"
    logger.log(logging.WARNING if loss else logging.INFO, "%s", "\n  ".join([title, *lines]))


def _lost_gain(parts: Collection[Part]) -> str | None:
    if all(part.fallback_reason for part in parts):
        return "it serves no part of this model"
    reasons = [part.fallback_reason for part in parts if part.name == DEFERRAL_PART]
    if any(reason and not reason.startswith(SWITCHED_OFF) for reason in reasons):
        return "deferred state writes are off, and with them most of the gain"
    return None


def require(switches: Iterable[str], parts: Collection[Part]) -> None:
    """Stops start-up unless each of these parts is ours, in every layer that has it."""
    problems = []
    for switch in switches:
        reasons = [part.fallback_reason for part in parts if part.switch == switch]
        if reason := first_reason(reasons or ["no layer has that part"]):
            problems.append(f"{switch} is required, but isn't ebbtide's: {reason}")
    if problems:
        raise RuntimeError("ebbtide: " + ". ".join(problems))
