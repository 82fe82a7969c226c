"""Checks and times every contender on one shape, and holds it to its target for an H100."""

from dataclasses import asdict
from functools import partial

from ebbtide.bench import targets, timing
from ebbtide.bench.measure import PEER_ERROR, WRONG, draw_layers, rounded, summary_of
from ebbtide.bench.prefill import contenders, layer
from ebbtide.bench.prefill.contenders import Builder, Call
from ebbtide.bench.prefill.shapes import TARGETS, Shape
from ebbtide.checks import prefill_oracle as oracle
from ebbtide.checks.draw import Arguments
from ebbtide.checks.oracle import relative_error
from ebbtide.harness.reports import Report

DEVICE = "cuda"
MAX_LAYERS = 16
Key = tuple[str, str]  # a contender's name and setting


def measure(shape: Shape, ceiling: float, hold_to_target: bool) -> Report:
    builders = contenders.builders(shape.work)
    errors, problems = check(shape, builders)
    row = {**asdict(shape), "microseconds": {}, "problems": problems}
    if "ebbtide" in problems:
        return row | targets.FAILED

    layers = draw_layers(partial(shape.draw, DEVICE), shape.traffic, MAX_LAYERS)
    calls = {_label(key): list(map(builders[key], layers)) for key in errors}
    by_setting = timing.microseconds_per_call(calls)
    # Later entries win, so each name keeps its fastest setting.
    best = {key[0]: key for key in sorted(errors, key=lambda key: -by_setting[_label(key)])}
    times = {name: by_setting[_label(key)] for name, key in best.items()}
    ours, peer = times["ebbtide"], contenders.PEERS[shape.work]
    ratios = {peer: times[peer] / ours} if peer in times else {}
    if ratios and shape in TARGETS:
        try:
            row["layer_microseconds"] = _time_layers(shape, {x: builders[best[x]] for x in best})
        except Exception as failure:  # it is vLLM's code, and the kernels' figures still count
            problems["the whole layer"] = summary_of(failure)
    return row | {
        "microseconds": rounded(times),
        "settings": rounded(by_setting),
        "host_microseconds": rounded(
            {name: timing.host_microseconds(calls[_label(key)][0]) for name, key in best.items()}
        ),
        "errors": {name: round(errors[key], 5) for name, key in best.items()},
        "speed_up": rounded(ratios),
        "share_of_ceiling": round(shape.traffic / ours * 1e6 / ceiling, 3),
        **targets.judge(ratios, {peer: TARGETS[shape]} if shape in TARGETS else {}, hold_to_target),
    }


def _time_layers(shape: Shape, builders: dict[str, Builder]) -> dict[str, float]:
    """Ours and the peer's, each with the conv and the norm, if their outputs agree."""

    def build(name: str, a: Arguments) -> Call:
        return layer.around(builders[name](a), shape, a, is_peer=name != "ebbtide")

    if (
        not relative_error(*(build(name, shape.draw(DEVICE, 0))() for name in builders))
        <= PEER_ERROR
    ):
        raise ValueError("the two outputs differ")
    layers = draw_layers(partial(shape.draw, DEVICE), shape.traffic, MAX_LAYERS)
    calls = {name: [build(name, a) for a in layers] for name in builders}
    return rounded(timing.microseconds_per_call(calls))


def _label(key: Key) -> str:
    return ", ".join(filter(None, key))


def check(shape: Shape, builders: dict[Key, Builder]) -> tuple[dict[Key, float], dict[str, str]]:
    """The output's error for each contender that is right, and what is wrong with the others."""
    exact = oracle.expected_of_long(shape.draw(DEVICE, 0))
    errors, problems = {}, {}
    for key, build in builders.items():
        a = shape.draw(DEVICE, 0)
        try:
            pairs = list(zip((build(a)(), a["state"][a["slots"]]), exact, strict=True))
        except Exception as failure:  # a peer may fail in any way, and the others still count
            problems[_label(key)] = summary_of(failure)
            continue
        if key[0] == "ebbtide":
            right = all(oracle.error_in_tolerances(*pair) <= 1 for pair in pairs)
        else:
            right = all(relative_error(*pair) <= PEER_ERROR for pair in pairs)
        if right:
            errors[key] = relative_error(*pairs[0])
        else:
            problems[_label(key)] = f"its result {WRONG}"
    return errors, problems
