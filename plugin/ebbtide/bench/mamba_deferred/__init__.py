"""`ebbtide bench mamba-deferred`: the deferred Mamba-2 step beside vLLM, over a run of steps."""

from functools import partial

from ebbtide.bench import render, time_shapes
from ebbtide.bench.deferred import GIB_NEEDED, measure
from ebbtide.bench.mamba_deferred import contenders, shapes
from ebbtide.bench.mamba_deferred.check import MambaReference
from ebbtide.cli import output

MAMBA = measure.Family(MambaReference, contenders.builders)


def mamba_deferred(quick: bool, as_json: bool) -> None:
    chosen = shapes.quick_shapes() if quick else shapes.all_shapes()
    row_of = partial(measure.measure, MAMBA)
    output.run(partial(time_shapes, chosen, row_of, GIB_NEEDED), render, as_json)
