"""Checks and times every contender on one shape."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Generic, NamedTuple

import torch

from ebbtide.bench import targets, timing
from ebbtide.bench.deferred.check import Reference
from ebbtide.bench.deferred.shapes import Case, StackShape
from ebbtide.bench.deferred.stacks import Builder
from ebbtide.bench.deferred.workload import Stack, Workload
from ebbtide.bench.measure import PEER_ERROR, WRONG, rounded, summary_of
from ebbtide.harness.reports import Report

DEVICE = "cuda"
ROUNDS = 3  # a replay is already the mean of hundreds of launches
OUR_ERROR = torch.finfo(torch.bfloat16).eps  # relative L2; the output is bf16, and the state may be


class Family(NamedTuple, Generic[Case]):
    """What differs between GDN and Mamba-2."""

    reference: Callable[[Workload[Case]], Reference[Case]]
    contenders: Callable[[StackShape[Case]], dict[str, Builder[Case]]]


def measure(
    family: Family[Case], shape: StackShape[Case], ceiling: float, hold_to_targets: bool
) -> Report:
    timing.release_memory()
    work = Workload(shape, DEVICE)
    stacks, errors, problems = _build_and_check(family, work)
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
        return row | targets.FAILED

    ours = times.pop("ebbtide")
    ratios = {name: time / ours for name, time in times.items()}
    return row | {
        "speed_up": rounded(ratios),
        "share_of_ceiling": round(shape.state_bytes / ours * 1e6 / ceiling, 3),
        **targets.judge(ratios, shape.targets, hold_to_targets),
    }


def _build_and_check(
    family: Family[Case], work: Workload[Case]
) -> tuple[dict[str, Stack], dict[str, float], dict[str, str]]:
    """The contenders that can be timed, their errors, and what is wrong with each other one."""
    reference = family.reference(work)
    stacks, errors, problems = {}, {}, {}
    for name, build in family.contenders(work.shape).items():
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
            problems[name] = f"its output {WRONG} by {error:.1%}"
    return stacks, errors, problems


def _microseconds_per_layer_and_step(stacks: dict[str, Stack]) -> dict[str, float]:
    timing.release_memory()
    graphs = {
        name: timing.capture([partial(stack.step, index) for index in range(stack.timed_steps)])
        for name, stack in stacks.items()
    }
    times = timing.microseconds_per_replay(graphs, ROUNDS)
    return {name: times[name] / (s.timed_steps * len(s.layers)) for name, s in stacks.items()}
