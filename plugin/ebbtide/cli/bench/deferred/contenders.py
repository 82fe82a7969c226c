"""Each library's way to take a step through many layers."""

from collections.abc import Callable
from importlib.util import find_spec

from torch import Tensor

from ebbtide import commit_log, deferred_delta_step
from ebbtide.checks.cases import Arguments, DeltaCase
from ebbtide.cli.bench.contenders import vllm_layer
from ebbtide.cli.bench.deferred import replayssm
from ebbtide.cli.bench.deferred.shapes import Shape
from ebbtide.cli.bench.deferred.workload import Stack, Workload

Builder = Callable[[Workload], Stack]

# vLLM's stock layer does the same work every step, and keeps a state for each token.
STOCK_STEPS = 4
STOCK_POOL_BYTES = 16 << 30


def installed(shape: Shape) -> dict[str, Builder]:
    builders: dict[str, Builder] = {"ebbtide": _ebbtide}
    if find_spec("vllm"):
        builders["vLLM"] = _vllm
        if shape.tokens == 1:  # vLLM refuses ReplaySSM with speculation for GDN
            builders["ReplaySSM"] = replayssm.stack
    return builders


def _ebbtide(work: Workload) -> Stack:
    drawn = work.draw(DeltaCase.deferred, work.shape.layers)
    log = work.shape.case().empty_log(len(drawn[0]["log"].cursors), work.device, len(drawn))
    layers: list[Arguments] = [a | {"log": log, "layer": i} for i, a in enumerate(drawn)]

    def step(index: int) -> Tensor:
        previous: Arguments = {"num_accepted": work.accepted(index - 1)}
        outputs = [deferred_delta_step(**layer | previous) for layer in layers]
        commit_log(log, log_rows=layers[0]["log_rows"], num_accepted=work.accepted(index))
        return outputs[-1]

    return Stack(layers, step)


def _vllm(work: Workload) -> Stack:
    shape = work.shape
    count = min(shape.layers, STOCK_POOL_BYTES // (shape.state_bytes * shape.tokens))
    layers = work.draw(DeltaCase.step, count)
    # A conv that is fed its own result at every step overflows.
    calls = [vllm_layer(layer, keep_input=True) for layer in layers]

    def step(index: int) -> Tensor:
        outputs = [call(work.accepted(index - 1)) for call in calls]
        return outputs[-1]

    return Stack(layers, step, STOCK_STEPS)
