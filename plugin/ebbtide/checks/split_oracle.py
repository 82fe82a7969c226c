"""Runs a deferred step whose log splits its checkpoints beside float64."""

from collections.abc import Callable

from torch import Tensor

from ebbtide.checks import oracle
from ebbtide.checks.draw import Arguments
from ebbtide.reference import planes
from ebbtide.reference.log import CURSOR_WORDS, exponents_of


def checkpoints(a: Arguments, count: int = 2) -> Tensor:
    """The pool's values in float64. With a `count` of 1, they are those that a step multiplies."""
    pool, values = a["state"], a["state"].double()
    for row, slot in zip(a["log_rows"].tolist(), a["slots"].tolist(), strict=True):
        page, exponents = pool[slot], exponents_of(a["log"].cursors, row, a.get("layer", 0), pool)
        assert exponents is not None
        if count == 1 and not exponents.any():
            page, exponents = page.clone(), exponents.clone()
            planes.split(page, exponents, pool[slot])
        values[slot] = planes.read(page, exponents, count)
    return values


def error(op: Callable[..., Tensor], a: Arguments) -> float:
    """Runs the step, and gives the worst `error_in_tolerances` of what it writes.

    A write-back must use both planes, and everything else the high one.
    """
    log = a["log"]._replace(cursors=a["log"].cursors[:, :CURSOR_WORDS])
    exact, whole = (
        oracle.expected(op, a | {"log": log, "state": checkpoints(a, count)}) for count in (1, 2)
    )
    op(**a)
    # Heads differ in size by orders of magnitude, so each is measured against its own.
    sizes = whole["state"].square().mean((2, 3), keepdim=True).sqrt().clamp(min=1e-300)
    exact["state"] = whole["state"] / sizes
    actual = oracle.by_name(a | {"log": log, "state": (checkpoints(a) / sizes).float()})
    return max(oracle.error_in_tolerances(actual[name], exact[name]) for name in exact)
