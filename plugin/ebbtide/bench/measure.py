"""Checks and times every contender on one shape."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from ebbtide.bench import contenders, timing
from ebbtide.bench.shapes import Shape
from ebbtide.bench.targets import FAILED
from ebbtide.checks import oracle
from ebbtide.checks.draw import Arguments
from ebbtide.cli.output import status_of
from ebbtide.harness.reports import Report

BYTES_PER_GRAPH = 600e6
MAX_LAYERS = 64
# Relative L2 error. Peers round the conv's result to 16 bits, and FP8 keeps 4 significant bits.
PEER_ERROR, PEER_FP8_ERROR = 0.02, 0.06
# Two kernels at the bandwidth limit differ by this much from run to run.
TIMING_NOISE = 0.01
COMPARED_AT_ONCE = 64  # slots or tokens; a comparison takes many times their memory
WRONG = "differs from the float64 reference"

Builders = dict[str, contenders.Builder]
Draw = Callable[[int], Arguments]  # takes a seed


def measure(shape: Shape, ceiling: float, hold_to_target: bool) -> Report:
    builders = contenders.installed(shape)
    times, problems = check_and_time(shape.op, partial(draw, shape), builders, shape.state_traffic)
    row = asdict(shape) | {"microseconds": rounded(times), "problems": problems}
    if "ebbtide" in problems:
        return row | FAILED
    ours = times.pop("ebbtide")
    ratios = {name: time / ours for name, time in times.items()}
    peer, must, goal = shape.target
    noise = TIMING_NOISE if shape.work == "recurrence" else 0  # its target is to match
    status = status_of(ratios.get(peer), must - noise) if hold_to_target else "ok"
    return row | {
        "speed_up": rounded(ratios),
        "share_of_ceiling": round(shape.state_traffic / ours * 1e6 / ceiling, 3),
        "target": {"peer": peer, "must": must, "goal": goal},
        "passed": status != "failed",
        "status": status,
    }


def draw(shape: Shape, seed: int) -> Arguments:
    if shape.work == "layer":
        return shape.case(seed).step("cuda")
    arguments = shape.case(seed).recurrent("cuda")
    return arguments | {"state": arguments["state"].contiguous()}  # FlashInfer's fastest layout


def draw_layers(draw: Draw, layer_bytes: int, most: int) -> list[Arguments]:
    """The separate layers that one graph visits."""
    count = min(max(round(BYTES_PER_GRAPH / layer_bytes), 2), most)
    return [draw(seed) for seed in range(count)]


def check_and_time(
    op: Callable[..., Tensor], draw: Draw, builders: Builders, state_traffic: int
) -> tuple[dict[str, float], dict[str, str]]:
    """The microseconds of each contender that does `op`'s work, and the others' problems."""
    problems = _check(op, draw, builders)
    layers = draw_layers(draw, state_traffic, MAX_LAYERS)
    calls = {name: list(map(builders[name], layers)) for name in builders if name not in problems}
    return timing.microseconds_per_call(calls), problems


def _check(op: Callable[..., Tensor], draw: Draw, builders: Builders) -> dict[str, str]:
    """What is wrong with each contender that can't be timed."""
    exact = oracle.expected(op, draw(0))
    problems = {}
    for name, build in builders.items():
        arguments = draw(0)
        try:
            results = arguments | {"out": build(arguments)().reshape(exact["out"].shape)}
        except Exception as error:  # a peer may fail in any way, and the others still count
            problems[name] = summary_of(error)
            continue
        for tensor, expected in exact.items():
            if not _close(results[tensor], expected, strict=name.startswith("ebbtide")):
                problems[name] = f"its {tensor} {WRONG}"
    return problems


def _close(actual: Tensor, exact: Tensor, strict: bool) -> bool:
    if strict:
        parts = zip(actual.split(COMPARED_AT_ONCE), exact.split(COMPARED_AT_ONCE), strict=True)
        return all(oracle.error_in_tolerances(*part) <= 1 for part in parts)
    difference = (actual.double() - exact).masked_fill_(exact.isnan(), 0)
    limit = PEER_FP8_ERROR if actual.dtype == torch.float8_e4m3fn else PEER_ERROR
    return bool(difference.norm() <= limit * exact.nan_to_num().norm())


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


def rounded(figures: dict[str, float]) -> dict[str, float]:
    return {name: round(figure, 3) for name, figure in figures.items()}
