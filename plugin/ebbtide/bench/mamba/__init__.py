"""`ebbtide bench mamba`: `selective_state_update` beside vLLM's and FlashInfer's."""

from functools import partial

from ebbtide.bench import render, time_shapes
from ebbtide.bench.mamba import measure, shapes
from ebbtide.cli import output

GIB_NEEDED = 24


def mamba(quick: bool, as_json: bool) -> None:
    chosen = shapes.quick_shapes() if quick else shapes.all_shapes()
    output.run(partial(time_shapes, chosen, measure.measure, GIB_NEEDED), render, as_json)
