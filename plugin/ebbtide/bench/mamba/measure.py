"""Checks and times every contender on one shape."""

from dataclasses import asdict, replace
from functools import partial

from ebbtide import selective_state_update
from ebbtide.bench import targets
from ebbtide.bench.mamba import contenders
from ebbtide.bench.mamba.shapes import Shape
from ebbtide.bench.measure import WRONG, check_and_time, rounded
from ebbtide.bench.shapes import state_bytes
from ebbtide.checks.draw import Arguments
from ebbtide.harness.reports import Report

DEVICE = "cuda"


def measure(shape: Shape, ceiling: float, hold_to_target: bool) -> Report:
    traffic = state_bytes(shape.case()) * (1 + shape.tokens)  # one read, and a write a token
    builders = contenders.builders()
    times, problems = check_and_time(
        selective_state_update, partial(draw, shape), builders, traffic
    )
    row = {"work": "update", **asdict(shape), "microseconds": rounded(times), "problems": problems}
    # An algorithm may refuse a shape or a GPU, but never be wrong.
    wrong = any(WRONG in problems.get(name, "") for name in contenders.ALGORITHMS)
    if wrong or "ebbtide" in problems:
        return row | targets.FAILED

    ours = times["ebbtide"]
    ratios = {peer: times[peer] / ours for peer in contenders.PEERS if peer in times}
    fastest = min(ratios, key=ratios.__getitem__, default=contenders.PEERS[0])
    return row | {
        "speed_up": rounded(ratios),
        "share_of_ceiling": round(traffic / ours * 1e6 / ceiling, 3),
        **targets.judge(ratios, {fastest: shape.target} if shape.target else {}, hold_to_target),
    }


def draw(shape: Shape, seed: int) -> Arguments:
    a = replace(shape.case(), seed=seed).update(DEVICE)
    return a | {"dst_state_batch_indices": a["state_batch_indices"]}  # as in vLLM, for decode too
