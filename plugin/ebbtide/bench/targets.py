"""Judges speed-ups against their targets."""

from collections.abc import Iterable
from typing import NamedTuple

from ebbtide.harness.reports import Report, Status

WORST_FIRST: tuple[Status, ...] = ("failed", "unmeasured", "ok")
FAILED = {"passed": False, "status": "failed"}


class Target(NamedTuple):
    """Our speed-up over a peer. The command fails below the must, and only reports the goal."""

    peer: str
    must: float = 1.0
    goal: float | None = None
    noise: float = 0  # A speed-up this far below the must still passes.


def status_of(ratio: float | None, must: float) -> Status:
    """There is no ratio if a contender is missing or failed."""
    if ratio is None:
        return "unmeasured"
    return "ok" if ratio >= must else "failed"


def judge(ratios: dict[str, float], targets: Iterable[Target], enforced: bool) -> Report:
    """A row has the status of its worst target."""
    judged: list[Report] = []
    for peer, must, goal, noise in targets:
        status = status_of(ratios.get(peer), must - noise) if enforced else "ok"
        judged.append({"peer": peer, "must": must, "goal": goal, "status": status})
    status = min((target["status"] for target in judged), key=WORST_FIRST.index, default="ok")
    return {"targets": judged, "passed": status != "failed", "status": status}
