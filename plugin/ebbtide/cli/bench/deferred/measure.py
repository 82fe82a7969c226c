"""Checks and times every contender on one shape."""

from dataclasses import asdict
from functools import partial

import torch

from ebbtide.cli.bench import timing
from ebbtide.cli.bench.deferred import contenders
from ebbtide.cli.bench.deferred.check import Reference
from ebbtide.cli.bench.deferred.shapes import Shape
from ebbtide.cli.bench.deferred.workload import Stack, Workload
from ebbtide.cli.bench.measure import PEER_ERROR, rounded, summary_of
from ebbtide.cli.output import Report, Status, status_of

DEVICE = "cuda"
ROUNDS = 3  # a replay is already the mean of hundreds of launches
OUR_ERROR = torch.finfo(torch.bfloat16).eps  # relative L2; the output is bf16, and the state may be
WORST_FIRST: tuple[Status, ...] = ("failed", "unmeasured", "ok")


def measure(shape: Shape, ceiling: float, hold_to_targets: bool) -> Report:
    timing.release_memory()
    work = Workload(shape, DEVICE)
    stacks, errors, problems = _build_and_check(work)
    times = _microseconds_per_layer_and_step(stacks)
    row = {
        "work": "deferred",
        **asdict(shape),
        "mean_accepted": round(float(work.counts.float().mean()), 3),
        "layers": {name: len(stack.layers) for name, stack in stacks.items()},
        "steps": {name: stack.timed_steps for name, stack in stacks.items()},
        "errors": errors,
        "microseconds": rounded(times),
        "problems": problems,
    }
    if "ebbtide" in problems:
        return row | {"passed": False, "status": "failed"}

    ours = times.pop("ebbtide")
    ratios = {name: time / ours for name, time in times.items()}
    targets: list[Report] = []
    for peer, (must, goal) in shape.targets.items():
        status = status_of(ratios.get(peer), must) if hold_to_targets else "ok"
        targets.append({"peer": peer, "must": must, "goal": goal, "status": status})
    status = min((target["status"] for target in targets), key=WORST_FIRST.index)
    return row | {
        "speed_up": rounded(ratios),
        "share_of_ceiling": round(shape.state_bytes / ours * 1e6 / ceiling, 3),
        "targets": targets,
        "passed": status != "failed",
        "status": status,
    }


def _build_and_check(work: Workload) -> tuple[dict[str, Stack], dict[str, float], dict[str, str]]:
    """The contenders that can be timed, their errors, and what is wrong with each other one."""
    reference = Reference(work)
    stacks, errors, problems = {}, {}, {}
    for name, build in contenders.installed(work.shape).items():
        try:
            stack = build(work)
            error = reference.error_of(stack)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # a peer may fail in any way, and the others still count
            problems[name] = summary_of(failure)
            continue
        if error <= (OUR_ERROR if name == "ebbtide" else PEER_ERROR):
            stacks[name], errors[name] = stack, round(error, 5)
        else:
            problems[name] = f"its output differs from the float64 reference by {error:.1%}"
    return stacks, errors, problems


def _microseconds_per_layer_and_step(stacks: dict[str, Stack]) -> dict[str, float]:
    timing.release_memory()
    graphs = {
        name: timing.capture([partial(stack.step, index) for index in range(stack.timed_steps)])
        for name, stack in stacks.items()
    }
    times = timing.microseconds_per_replay(graphs, ROUNDS)
    return {name: times[name] / (s.timed_steps * len(s.layers)) for name, s in stacks.items()}
