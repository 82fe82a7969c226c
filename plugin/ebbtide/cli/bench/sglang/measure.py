"""Checks and times both contenders on one shape."""

from dataclasses import asdict
from functools import partial

from ebbtide.cli.bench import targets
from ebbtide.cli.bench.measure import check_and_time, rounded
from ebbtide.cli.bench.sglang import contenders
from ebbtide.cli.bench.sglang.contenders import PEER
from ebbtide.cli.bench.sglang.shapes import Shape
from ebbtide.cli.bench.shapes import state_bytes
from ebbtide.cli.output import Report
from ebbtide.sglang import mamba

DEVICE = "cuda"


def measure(shape: Shape, ceiling: float, hold_to_target: bool) -> Report:
    traffic = 2 * state_bytes(shape.case())  # the least: one read and one write
    times, problems = check_and_time(
        shape.op, partial(shape.draw, DEVICE), contenders.builders(shape.work), 2 * traffic
    )
    row = {
        "work": shape.work,
        **asdict(shape),
        "microseconds": rounded(times),
        "problems": problems,
    }
    if "ebbtide" in problems:
        return row | targets.FAILED
    ratios = {PEER: times[PEER] / times["ebbtide"]} if PEER in times else {}
    left_to_sglang = shape.work == "Mamba-2 decode" and shape.batch < mamba.LEAST_DECODES
    return row | {
        "speed_up": rounded(ratios),
        "share_of_ceiling": round(traffic / times["ebbtide"] * 1e6 / ceiling, 3),
        **targets.judge(ratios, {} if left_to_sglang else {PEER: (1, shape.goal)}, hold_to_target),
    }
