"""The trial of an op that leaves nothing for later: a graph that calls it once for each layer.

A contender's builder takes a layer's arguments, and gives a call that returns the output.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ebbtide.bench.suite import Call, Contender, Graph, Mismatch, Trial
from ebbtide.checks import oracle
from ebbtide.checks.draw import Arguments, Case

BYTES_PER_GRAPH = 600e6
MAX_LAYERS = 64
# These are relative L2 errors. Peers round the conv's result to 16 bits, and FP8 keeps 4 bits.
PEER_ERROR, PEER_FP8_ERROR = 0.02, 0.06
COMPARED_AT_ONCE = 64  # A comparison takes many times the memory of the slots or tokens in it.


class Check(NamedTuple):
    """Our results must be within the op's own tolerance, and a peer's only need to be close."""

    expected: Callable[[Arguments], dict[str, Tensor]]  # in float64, for each written argument
    in_tolerance: Callable[[Tensor, Tensor, Arguments], bool]  # It takes actual, then expected.
    peer_error: float = PEER_ERROR


def elementwise(op: Call) -> Check:
    def in_tolerance(actual: Tensor, exact: Tensor, a: Arguments) -> bool:
        parts = zip(actual.split(COMPARED_AT_ONCE), exact.split(COMPARED_AT_ONCE), strict=True)
        return all(oracle.error_in_tolerances(*part) <= 1 for part in parts)

    return Check(partial(oracle.expected, op), in_tolerance)


@dataclass
class Layers(Trial):
    draw: Callable[[int], Arguments]  # It takes a seed.
    rules: Check
    count: int
    laps: int = 1  # How often the graph goes through the layers.
    shared: tuple[str, ...] = ()  # The arguments that are one tensor for all layers.
    layers_per_call: int = 1  # More than 1 if a builder makes its own copies of the layer.

    def __post_init__(self) -> None:
        self._exact = self.rules.expected(self.draw(0))

    @cached_property
    def layers(self) -> list[Arguments]:
        return sharing([self.draw(seed) for seed in range(self.count)], self.shared)

    def check(self, contender: Contender) -> float:
        a = self.draw(0)
        out = contender.build(a)()
        results = a | {"out": out.reshape(self._exact["out"].shape)}
        for name, exact in self._exact.items():
            actual = results[name]
            if contender.is_ours:
                right = self.rules.in_tolerance(actual, exact, results)
            else:
                is_fp8 = actual.dtype == torch.float8_e4m3fn
                limit = PEER_FP8_ERROR if is_fp8 else self.rules.peer_error
                right = error_in_used_slots(actual, exact) <= limit
            if not right:
                raise Mismatch(f"its {name} differs from the float64 reference")
        return error_in_used_slots(results["out"], self._exact["out"])

    def graph(self, contender: Contender) -> Graph:
        calls = [contender.build(dict(layer)) for layer in self.layers]
        calls[0]()  # A first call may do host work that a graph can't capture.
        return Graph(calls * self.laps, self.layers_per_call)


def layer_count(layer_bytes: int, most: int = MAX_LAYERS) -> int:
    """Enough layers that a graph's launch counts for little."""
    return min(max(round(BYTES_PER_GRAPH / layer_bytes), 2), most)


def state_bytes(case: Case) -> int:
    """The bytes of one state for each sequence."""
    return math.prod(case.state_shape) * case.state_dtype.itemsize * len(case.lengths)


def calling(op: Call, **options: object) -> Callable[[Arguments], Call]:
    """The builder for an op that takes a layer's arguments as they are."""
    return lambda a: partial(op, **a, **options)


def error_in_used_slots(actual: Tensor, exact: Tensor) -> float:
    """The relative L2 error, leaving out the unused slots, where `exact` is NaN."""
    difference = (actual.double() - exact).masked_fill_(exact.isnan(), 0)
    return float(difference.norm() / exact.nan_to_num().norm())


def sharing(layers: list[Arguments], names: tuple[str, ...]) -> list[Arguments]:
    shared = {name: dense(layers[0][name]) for name in names if name in layers[0]}
    return [layer | shared for layer in layers]


def dense(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also resets the strides of axes of size 1."""
    return tensor.new_empty(tensor.shape).copy_(tensor)
