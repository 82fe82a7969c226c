"""Checks and times both contenders on one shape."""

from dataclasses import asdict
from functools import partial

import torch

from ebbtide import fused_delta_step
from ebbtide.bench import targets, timing
from ebbtide.bench.mamba_deferred.check import exact_step
from ebbtide.bench.measure import PEER_ERROR, WRONG, check_and_time, rounded, summary_of
from ebbtide.bench.sglang import decode, prefill, verify
from ebbtide.bench.sglang.decode import PEER
from ebbtide.bench.sglang.shapes import VERIFIED_TOKENS, Shape
from ebbtide.bench.shapes import state_bytes
from ebbtide.checks import oracle
from ebbtide.checks.draw import Arguments
from ebbtide.engines.sglang import mamba
from ebbtide.harness.reports import Report

DEVICE = "cuda"
LAYERS, LAYERS_OF_A_LARGE_BATCH, LARGE_BATCH = 24, 6, 64
VERIFIERS = {"ebbtide": verify.ours, PEER: verify.stock}


def measure(shape: Shape, ceiling: float, hold_to_target: bool) -> Report:
    traffic = 2 * state_bytes(shape.case())  # the least: one read and one write
    if shape.tokens == 1:
        draw, builders = partial(shape.draw, DEVICE), decode.builders(shape.family)
        times, problems = check_and_time(shape.decode_op, draw, builders, 2 * traffic)
    elif shape.tokens == VERIFIED_TOKENS:
        times, problems = _check_and_time_verify(shape)
    else:
        traffic = shape.prompts().traffic
        times, problems = prefill.check_and_time(shape.prompts())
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


def _check_and_time_verify(shape: Shape) -> tuple[dict[str, float], dict[str, str]]:
    layers = LAYERS if shape.batch < LARGE_BATCH else LAYERS_OF_A_LARGE_BATCH
    exact, calls, problems = exact_verify(shape, shape.draw(DEVICE, 0)), {}, {}
    for name, build in VERIFIERS.items():
        layer = shape.draw(DEVICE, 0)
        try:
            call = build(verify.Model(shape.family, layer, layers))
            problem = why_wrong(layer | {"out": call()}, exact, is_ours=name != PEER)
        except Exception as error:  # the other still counts
            problem = summary_of(error)
        if problem:
            problems[name] = problem
        else:
            calls[name] = [call]
    del exact
    times = timing.microseconds_per_call(calls)
    return {name: time / layers for name, time in times.items()}, problems


def exact_verify(shape: Shape, layer: Arguments) -> Arguments:
    """With every draft accepted, a verify and its commit are a plain step."""
    return (
        exact_step(layer) if shape.family == "Mamba-2" else oracle.expected(fused_delta_step, layer)
    )


def why_wrong(results: Arguments, exact: Arguments, is_ours: bool) -> str | None:
    slots = results["slots"]
    for name in ("out", "state", "conv_state"):
        actual, expected = results[name].reshape(exact[name].shape), exact[name]
        if name != "out":
            actual, expected = actual[slots], expected[slots]
        # One rounding to its type, and those of the log's entries.
        ours = (torch.finfo(actual.dtype).eps + torch.finfo(torch.float16).eps) / 2
        if not oracle.relative_error(actual, expected.double()) <= (
            ours if is_ours else PEER_ERROR
        ):
            return f"its {name} {WRONG}"
    return None
