"""What our layers share, and what the runner's side of deferred writes asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ebbtide.engines.common.projections import Heads
from ebbtide.engines.vllm import api
from ebbtide.ops.log import StateLog


class LayerLog(NamedTuple):
    log: StateLog
    layer: int
    rows: Tensor  # of the batch's steps, in order
    arrivals: Tensor  # the Mamba-2 step's workspace


class Rounding(TypedDict, total=False):
    """Arguments for one call of an op that writes states. Without them, it rounds to nearest."""

    rand_seed: Tensor
    philox_rounds: int


class ServedLayer(ABC):
    # From vLLM's layer.
    prefix: str
    kv_cache: tuple[Tensor, ...]

    has_channel_gate = False
    changes_trace = False  # whether torch.compile sees other code than in vLLM's layer
    why_stock: str | None  # why vLLM's kernels run it after all
    why_stock_prefill: str | None = None  # the same for its prefill, in a family that has ours
    why_not_deferred: str | None = None
    is_deferred = False
    log: LayerLog | None = None  # set where state writes are deferred

    @cached_property
    @abstractmethod
    def heads(self) -> Heads: ...

    @abstractmethod
    def stepped_rows(self, batch: object, rows: int) -> npt.NDArray[np.bool_]:
        """Which of the first `rows` rows of this metadata take a step."""

    def follow_decision(self, why_undeferred: str | None) -> None:
        """Called once the engine core has decided whether state writes are deferred."""
        self.is_deferred = not why_undeferred

    def describe_steps(self) -> str:
        """For the start-up table."""
        return ""

    def rounding(self) -> Rounding:
        return {}

    def allocate_log(self, layers: int, rows: int, capacity: int, device: torch.device) -> StateLog:
        return StateLog.allocate(
            **self.heads._asdict(),
            layers=layers,
            rows=rows,
            capacity=capacity,
            channel_decay=self.has_channel_gate,
            device=device,
        )

    def _batch(self) -> object:
        """The layer's metadata, or None in a profile run."""
        by_layer = api.get_forward_context().attn_metadata
        return by_layer.get(self.prefix) if isinstance(by_layer, dict) else None

    @contextmanager
    def _as_the_batch(self, metadata: object) -> Iterator[None]:
        """Shows vLLM's own code only a part of the batch."""
        context = api.get_forward_context()
        whole_batch, context.attn_metadata = context.attn_metadata, {self.prefix: metadata}
        try:
            yield
        finally:
            context.attn_metadata = whole_batch
