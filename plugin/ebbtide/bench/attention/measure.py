"""Checks and times every contender on one shape, and holds it to its target for an H100."""

from dataclasses import asdict

from ebbtide.bench import targets, timing
from ebbtide.bench.attention import contenders
from ebbtide.bench.attention.contenders import FA3_BF16, FA3_FP8, XQA
from ebbtide.bench.attention.shapes import NEMOTRON_3, TARGETED, Shape
from ebbtide.bench.contenders import Builder
from ebbtide.bench.measure import PEER_FP8_ERROR, WRONG, draw_layers, rounded, summary_of
from ebbtide.checks import attention_oracle as oracle
from ebbtide.checks.draw import Arguments
from ebbtide.checks.oracle import relative_error
from ebbtide.harness.reports import Report

DEVICE = "cuda"
MAX_LAYERS, MAX_PREFILL_LAYERS = 32, 8
DECODE_LAPS = 4  # through the layers, so that writing back the flushed L2 counts for little
AS_DECODE = "ebbtide, one token"
# Head size: the peer, and the speed-up that is a must and the goal.
PREFILL_TARGETS = {256: (FA3_BF16, (1.15, 1.55)), 128: (FA3_FP8, (1.05, 1.5))}


def measure(shape: Shape, ceiling: float, hold_to_target: bool) -> Report:
    builders = contenders.builders(shape.work == "prefill")
    errors, problems = _check(shape.case(0).draw(DEVICE), builders)
    row = {"work": shape.work, **asdict(shape), "microseconds": {}, "problems": problems}
    if "ebbtide" in problems:
        return row | targets.FAILED
    builders = {key: build for key, build in builders.items() if key[0] not in problems}
    if shape.work == "verify":
        builders[AS_DECODE, 0] = lambda a: contenders.ours(_last_tokens(a))

    times = _fastest(shape, builders)
    ours = times["ebbtide"]
    ratios = {peer: times[peer] / ours for peer in contenders.PEERS if peer in times}
    floor = shape.cache_bytes / ceiling * 1e6
    error_ratio = errors["ebbtide"] / errors[FA3_FP8] if FA3_FP8 in errors else None
    return row | {
        "microseconds": rounded(times),
        "speed_up": rounded(ratios),
        "share_of_ceiling": round(floor / ours, 3),
        "teraflops": round(shape.operations / ours / 1e6, 1),
        "error_ratio": error_ratio and round(error_ratio, 3),
        **targets.judge(ratios, target(shape, times, floor), hold_to_target),
        **(targets.FAILED if (error_ratio or 0) > oracle.PEER_ERROR_RATIO else {}),
    }


def target(shape: Shape, times: dict[str, float], floor: float) -> targets.Targets:
    """A goal that is a time becomes a speed-up over the peer. `floor` is the cache's read time."""
    if shape not in TARGETED:
        return {}
    if shape.work == "prefill":
        return dict([PREFILL_TARGETS[shape.head_size]])
    timed = [peer for peer in (FA3_FP8, XQA) if peer in times]
    if not timed:
        return {FA3_FP8: (1.0, None)}
    peer = min(timed, key=times.__getitem__)
    if shape.batch == 1:
        return {peer: (1.0, 1.3)}
    if shape.work == "verify":
        return {peer: (1.0, round(times[peer] / (1.05 * times[AS_DECODE]), 2))}
    share = 0.9 if (shape.heads, shape.kv_heads, shape.head_size) == NEMOTRON_3 else 0.97
    must = 0.98 if floor / times[peer] > 0.95 else 1.0
    return {peer: (must, round(times[peer] / (floor / share), 2))}


def _check(
    a: Arguments, builders: dict[tuple[str, int], Builder]
) -> tuple[dict[str, float], dict[str, str]]:
    """Each contender's least error, and what is wrong with those that can't be timed."""
    exact, _ = oracle.expected(a)
    errors: dict[str, float] = {}
    problems = {}
    for (name, _setting), build in builders.items():
        a["out"].fill_(float("nan"))
        try:
            build(a)()
        except Exception as failure:  # a peer may fail in any way, and the others still count
            problems[name] = summary_of(failure)
            continue
        error = relative_error(a["out"], exact)
        close = error <= PEER_FP8_ERROR
        if not close or (name == "ebbtide" and oracle.error_in_tolerances(a, exact) > 1):
            problems[name] = f"its output {WRONG}"
        errors[name] = min(error, errors.get(name, error))
    return {name: error for name, error in errors.items() if name not in problems}, problems


def _fastest(shape: Shape, builders: dict[tuple[str, int], Builder]) -> dict[str, float]:
    """Each contender's microseconds at its best setting."""
    most = MAX_PREFILL_LAYERS if shape.work == "prefill" else MAX_LAYERS
    layers = draw_layers(lambda seed: shape.case(seed).draw(DEVICE), shape.cache_bytes, most)
    laps = 1 if shape.work == "prefill" else DECODE_LAPS
    calls = {repr(key): list(map(build, layers)) * laps for key, build in builders.items()}
    times = timing.microseconds_per_call(calls)
    return {
        name: min(times[repr(key)] for key in builders if key[0] == name) for name, _ in builders
    }


def _last_tokens(a: Arguments) -> Arguments:
    step = a["max_query_len"]
    return a | {name: a[name][step - 1 :: step] for name in ("q", "out")} | {"cu_seqlens": None}
