"""The Mamba-2 shapes that are timed, and the speed that each has to reach on an H100."""

from dataclasses import dataclass
from itertools import product

import torch

from ebbtide.bench.shapes import BATCHES, State
from ebbtide.checks.mamba_cases import MambaCase

GROUPS = 8
MODELS = ((64, 64), (96, 80))  # the heads and dim of Nemotron-3-Nano-30B and -4B
# Tokens and batch: the speed-up over the faster peer that is a must, and the goal.
TARGETS = {
    (1, 16): (1.0, 1.04),
    (1, 128): (1.0, 1.04),
    (4, 1): (1.1, 1.4),
    (4, 16): (1.0, 1.07),
    (4, 128): (1.0, 1.07),
}


@dataclass(frozen=True)
class Shape:
    tokens: int
    batch: int
    state: State = "float32"
    heads: int = 64
    dim: int = 64
    dstate: int = 128

    def case(self) -> MambaCase:
        return MambaCase(
            lengths=(self.tokens,) * self.batch,
            groups=GROUPS,
            group=self.heads // GROUPS,
            dim=self.dim,
            dstate=self.dstate,
            state_dtype=getattr(torch, self.state),
            slot_columns=self.tokens if self.tokens > 1 else 0,
            page_padding=0,
        )

    @property
    def has_targets(self) -> bool:
        """The others are only reported."""
        return (self.state, self.dstate) == ("float32", 128)

    @property
    def target(self) -> tuple[float, float] | None:
        return TARGETS.get((self.tokens, self.batch)) if self.has_targets else None


def all_shapes() -> list[Shape]:
    steps = list(product((1, 4), BATCHES))
    return [
        *(Shape(*step, "float32", *model) for model in MODELS for step in steps),
        *(Shape(*step, "bfloat16") for step in steps),
        *(Shape(*step, dstate=dstate) for dstate in (96, 256) for step in steps),
    ]


def quick_shapes() -> list[Shape]:
    return [shape for shape in all_shapes() if shape.target]
