"""What every contender is given: its layers' arguments, and the tokens that each step accepts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ebbtide.bench.contenders import dense
from ebbtide.bench.deferred.shapes import Case, StackShape
from ebbtide.checks.draw import Arguments

STEPS = 64
ACCEPTED_SHARE = 0.7
SHARED = ("slots", "cu_seqlens", "log_rows", "arrivals")

ArgumentsOf = Callable[[Case, str], Arguments]  # takes a device too


class Stack(NamedTuple):
    """A contender's layers."""

    layers: list[Arguments]
    step: Callable[[int], Tensor]  # takes that step in every layer, and gives the last's output
    timed_steps: int = STEPS


class Workload(Generic[Case]):
    """A cycle of steps, so that a graph can be replayed: step -1 is the last, and precedes 0."""

    def __init__(self, shape: StackShape[Case], device: str) -> None:
        self.shape, self.device = shape, device
        self.counts = _acceptance(shape.tokens, shape.batch)
        # Triton compiles again for a pointer of another alignment, so these aren't views.
        self._on_device = [row.to(device, copy=True) for row in self.counts]

    def accepted(self, step: int) -> Tensor | None:
        return self._on_device[step] if self.shape.tokens > 1 else None

    def draw(
        self, arguments_of: ArgumentsOf[Case], count: int, page_padding: int = 0
    ) -> list[Arguments]:
        """Separate layers, which share their routing as in an engine."""
        case = replace(self.shape.case(), page_padding=page_padding)
        layers = [arguments_of(replace(case, seed=seed), self.device) for seed in range(count)]
        shared = {name: dense(layers[0][name]) for name in SHARED if name in layers[0]}
        return [layer | shared for layer in layers]


def _acceptance(tokens: int, batch: int) -> Tensor:
    """`[steps, batch]`. A fixed number of drafts is accepted, so the mean holds at batch 1 too."""
    order = torch.randperm(STEPS * batch * (tokens - 1), generator=torch.Generator().manual_seed(0))
    kept = order < round(STEPS * batch * (ACCEPTED_SHARE * tokens - 1))
    return 1 + kept.view(STEPS, batch, tokens - 1).sum(2, dtype=torch.int32)
