"""The two ways to step through many layers: with our log, and with a state for each token."""

from collections.abc import Callable

from torch import Tensor

from ebbtide import commit_log
from ebbtide.bench.deferred.shapes import Case
from ebbtide.bench.deferred.workload import ArgumentsOf, Stack, Workload
from ebbtide.checks.draw import Arguments

Builder = Callable[[Workload[Case]], Stack]

# vLLM's stock layer does the same work every step, and keeps a state for each token.
STOCK_STEPS = 4
STOCK_POOL_BYTES = 16 << 30


def deferring(
    work: Workload[Case], arguments_of: ArgumentsOf[Case], op: Callable[..., Tensor]
) -> Stack:
    drawn = work.draw(arguments_of, work.shape.layers)
    log = work.shape.case().empty_log(len(drawn[0]["log"].cursors), work.device, len(drawn))
    layers: list[Arguments] = [a | {"log": log, "layer": i} for i, a in enumerate(drawn)]

    def step(index: int) -> Tensor:
        previous: Arguments = {"num_accepted": work.accepted(index - 1)}
        outputs = [op(**layer | previous) for layer in layers]
        commit_log(log, log_rows=layers[0]["log_rows"], num_accepted=work.accepted(index))
        return outputs[-1]

    return Stack(layers, step)


def writing_every_state(
    work: Workload[Case],
    arguments_of: ArgumentsOf[Case],
    call_of: Callable[[Arguments], Callable[[Tensor | None], Tensor]],
) -> Stack:
    """A layer's call takes the last step's accepted counts."""
    shape = work.shape
    count = min(shape.layers, STOCK_POOL_BYTES // (shape.state_bytes * shape.tokens))
    layers = work.draw(arguments_of, count)
    calls = list(map(call_of, layers))

    def step(index: int) -> Tensor:
        outputs = [call(work.accepted(index - 1)) for call in calls]
        return outputs[-1]

    return Stack(layers, step, STOCK_STEPS)
