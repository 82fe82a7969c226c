"""The shapes that are timed, and the speed that each has to reach on an H100."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from ebbtide import fused_delta_step, recurrent_delta_rule
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Case

TARGET_GPU = "H100"
BATCHES = (1, 16, 128)
KEY_HEADS = 16
# Batch: the speed-up that a layer must reach, and its goal.
LAYER_TARGETS = {1: (1.3, 1.8), 16: (1.05, 1.2), 128: (1.0, 1.07)}

State = Literal["float32", "bfloat16"]
Variant = Literal["", "FP8 out", "fp16", "interleaved"]


def state_bytes(case: Case) -> int:
    """One read of every sequence's state."""
    return math.prod(case.state_shape) * case.state_dtype.itemsize * len(case.lengths)


@dataclass(frozen=True)
class Shape:
    work: Literal["layer", "recurrence"]  # a layer is conv, recurrence and norm
    value_heads: int
    state: State
    tokens: int
    batch: int
    variant: Variant = ""

    @property
    def op(self) -> Callable[..., torch.Tensor]:
        return fused_delta_step if self.work == "layer" else recurrent_delta_rule

    def case(self, seed: int) -> DeltaCase:
        return DeltaCase(
            lengths=(self.tokens,) * self.batch,
            key_heads=KEY_HEADS,
            group=self.value_heads // KEY_HEADS,
            dtype=torch.float16 if self.variant == "fp16" else torch.bfloat16,
            state_dtype=getattr(torch, self.state),
            slot_columns=self.tokens if self.tokens > 1 else 0,
            interleaved=self.variant == "interleaved",
            fp8=self.variant == "FP8 out",
            page_padding=0,
            seed=seed,
        )

    @property
    def state_traffic(self) -> int:
        """Bytes of state read once, and written after each token."""
        return state_bytes(self.case(0)) * (1 + self.tokens)

    @property
    def target(self) -> tuple[str, float, float | None]:
        """The peer to beat, the ratio that must be reached, and the goal."""
        if self.work == "recurrence":
            return "FlashInfer", 1.0, None
        if self.variant or self.value_heads == KEY_HEADS:
            return "vLLM", 1.0, None
        return "vLLM", *LAYER_TARGETS[self.batch]


def all_shapes() -> list[Shape]:
    works: tuple[Literal["layer", "recurrence"], ...] = ("layer", "recurrence")
    states: tuple[State, ...] = ("float32", "bfloat16")
    main = itertools.product(works, (32, 48), states, (1, 4), BATCHES)
    shapes = list(itertools.starmap(Shape, main))
    steps = list(itertools.product((1, 4), BATCHES))
    shapes += [Shape("layer", 16, "float32", *step) for step in steps]
    shapes += [Shape("layer", 32, "float32", *step, "FP8 out") for step in steps]
    shapes += [Shape("layer", 32, "float32", *step, "fp16") for step in steps]
    return shapes + [Shape("layer", 32, "bfloat16", *step, "interleaved") for step in steps]


def quick_shapes() -> list[Shape]:
    return [Shape("layer", 32, "float32", *step) for step in itertools.product((1, 4), BATCHES)]
