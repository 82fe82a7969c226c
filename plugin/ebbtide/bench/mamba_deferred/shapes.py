"""The Mamba-2 shapes that are timed, and the speed that each has to reach on an H100."""

from dataclasses import dataclass
from itertools import product

from ebbtide.bench.deferred.shapes import StackShape
from ebbtide.bench.mamba import shapes
from ebbtide.bench.shapes import BATCHES
from ebbtide.bench.targets import Targets
from ebbtide.checks.mamba_cases import MambaCase

# By tokens and batch.
TARGETS: dict[tuple[int, int], Targets] = {
    (1, 128): {"vLLM": (1.7, 2.0), "ReplaySSM": (1.0, 1.15)},
    (4, 128): {"vLLM": (3.0, 4.2), "ReplaySSM": (1.8, 2.6)},
}


@dataclass(frozen=True)
class Shape(shapes.Shape, StackShape[MambaCase]):
    @property
    def targets(self) -> Targets:
        return TARGETS.get((self.tokens, self.batch), {}) if self.has_targets else {}


def all_shapes() -> list[Shape]:
    steps = list(product((1, 4), BATCHES))
    return [
        *(Shape(*step, "float32", *model) for model in shapes.MODELS for step in steps),
        *(Shape(tokens, 128, "bfloat16") for tokens in (1, 4)),
        *(Shape(tokens, 128, dstate=dstate) for dstate in (96, 256) for tokens in (1, 4)),
    ]


def quick_shapes() -> list[Shape]:
    return [shape for shape in all_shapes() if shape.targets]
