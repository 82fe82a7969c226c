"""The shapes that are timed, and the speed that each has to reach on an H100."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from typing import Generic, TypeVar

from ebbtide.bench import shapes
from ebbtide.bench.targets import Targets
from ebbtide.checks import draw
from ebbtide.checks.delta_cases import DeltaCase

GROUP_LAYERS = 8  # in each of vLLM's cache groups, for Qwen3.5-9B
MODEL_LAYERS = 24
# The least state that is read between two visits to a layer. An H100's L2 cache holds 50 MiB.
BYTES_PER_STEP = 128 << 20

Case = TypeVar("Case", bound=draw.Case)


@dataclass(frozen=True)
class StackShape(ABC, Generic[Case]):
    """A step through many layers, of GDN or of Mamba-2."""

    tokens: int
    batch: int

    @abstractmethod
    def case(self) -> Case: ...

    @property
    @abstractmethod
    def targets(self) -> Targets: ...

    @property
    def state_bytes(self) -> int:
        return shapes.state_bytes(self.case())

    @property
    def layers(self) -> int:
        """Whole cache groups, and at small batch no fewer layers than a model has."""
        groups = math.ceil(BYTES_PER_STEP / self.state_bytes / GROUP_LAYERS)
        return max(groups * GROUP_LAYERS, MODEL_LAYERS if self.batch <= 16 else 0)


@dataclass(frozen=True)
class Shape(StackShape[DeltaCase]):
    state: shapes.State = "float32"
    value_heads: int = 32

    def case(self) -> DeltaCase:
        return shapes.Shape("layer", self.value_heads, self.state, self.tokens, self.batch).case(0)

    @property
    def targets(self) -> Targets:
        return TARGETS.get(self, {"vLLM": (1.0, None)})


TARGETS: dict[Shape, Targets] = {
    Shape(tokens=1, batch=1): {"vLLM": (1.2, 1.6)},
    Shape(tokens=1, batch=128): {"vLLM": (1.7, 2.0), "ReplaySSM": (1.05, 1.2)},
    Shape(tokens=4, batch=1): {"vLLM": (1.2, 1.6)},
    Shape(tokens=4, batch=128): {"vLLM": (3.0, 4.2)},
}


def all_shapes() -> list[Shape]:
    return [
        *(Shape(*step) for step in product((1, 4), (1, 4, 16, 64, 128, 512))),
        *(Shape(*step) for step in product((2, 8), shapes.BATCHES)),
        *(Shape(*step, "bfloat16") for step in product((1, 4), shapes.BATCHES)),
        *(Shape(tokens, 128, value_heads=48) for tokens in (1, 4)),
    ]


def quick_shapes() -> list[Shape]:
    return list(TARGETS)
