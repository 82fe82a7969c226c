"""The statistics of `benchmarks/side_by_side.py`."""

import itertools
import runpy
import statistics
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/side_by_side.py"))


def test_a_machine_that_keeps_slowing_favours_neither_side():
    slowness = (1.05**batch for batch in itertools.count())
    sides = [lambda workload: next(slowness), lambda workload: 1.1 * next(slowness)]
    assert statistics.median(SCRIPT["gains"](sides, None, 20)) == pytest.approx(1.1, rel=2e-3)


@pytest.mark.parametrize(("count", "ranks"), [(1, (1, 1)), (10, (2, 9)), (60, (22, 39))])
def test_the_medians_interval_has_the_binomial_ranks(count, ranks):
    assert SCRIPT["median_interval"](range(count, 0, -1)) == ranks
