"""`ebbtide bench deferred`: the deferred step beside vLLM's layers, over a run of steps."""

from functools import partial

from ebbtide.bench import render, time_shapes
from ebbtide.bench.deferred import contenders, measure, shapes
from ebbtide.bench.deferred.check import DeltaReference
from ebbtide.cli import output

GIB_NEEDED = 32
GDN = measure.Family(DeltaReference, contenders.installed)


def deferred(quick: bool, as_json: bool) -> None:
    chosen = shapes.quick_shapes() if quick else shapes.all_shapes()
    row_of = partial(measure.measure, GDN)
    output.run(partial(time_shapes, chosen, row_of, GIB_NEEDED), render, as_json)
