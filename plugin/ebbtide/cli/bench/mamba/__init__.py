"""`ebbtide bench mamba`: `selective_state_update` beside vLLM's and FlashInfer's."""

from functools import partial

from ebbtide.cli import output
from ebbtide.cli.bench import MustsOption, render, time_shapes
from ebbtide.cli.bench.mamba import measure, shapes

GIB_NEEDED = 24


def mamba(quick: MustsOption = False, as_json: output.JsonOption = False) -> None:
    """Time selective_state_update and each of its algorithms beside vLLM's and FlashInfer's."""
    chosen = shapes.quick_shapes() if quick else shapes.all_shapes()
    output.run(partial(time_shapes, chosen, measure.measure, GIB_NEEDED), render, as_json)
