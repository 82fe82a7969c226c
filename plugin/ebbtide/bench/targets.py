"""Holds a row's timings to the speed-ups that it has to reach on an H100."""

from ebbtide.cli.output import status_of
from ebbtide.harness.reports import Report, Status

Targets = dict[str, tuple[float, float | None]]  # peer: the speed-up that is a must, and the goal
WORST_FIRST: tuple[Status, ...] = ("failed", "unmeasured", "ok")
FAILED = {"passed": False, "status": "failed"}


def judge(ratios: dict[str, float], targets: Targets, held: bool) -> Report:
    """A row is as good as its worst target."""
    judged: list[Report] = []
    for peer, (must, goal) in targets.items():
        status = status_of(ratios.get(peer), must) if held else "ok"
        judged.append({"peer": peer, "must": must, "goal": goal, "status": status})
    status = min((target["status"] for target in judged), key=WORST_FIRST.index, default="ok")
    return {"targets": judged, "passed": status != "failed", "status": status}
