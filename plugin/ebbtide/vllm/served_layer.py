"""What our layers share, and what the runner's side of deferred writes asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor
from vllm.forward_context import get_forward_context

from ebbtide.adapters.projections import Heads
from ebbtide.ops.log import StateLog


class LayerLog(NamedTuple):
    log: StateLog
    layer: int
    rows: Tensor  # of the batch's steps, in order
    arrivals: Tensor  # the Mamba-2 step's workspace


class ServedLayer(ABC):
    # From vLLM's layer.
    prefix: str
    kv_cache: tuple[Tensor, ...]

    has_channel_gate = False
    why_stock: str | None  # why vLLM's kernels run it after all
    why_stock_prefill: str | None  # the same for its prefill, in a family that has ours
    why_not_deferred: str | None = None
    needs_deferral = False  # to be faster than vLLM's kernels
    log: LayerLog | None = None  # set where state writes are deferred

    @cached_property
    @abstractmethod
    def heads(self) -> Heads: ...

    def allocate_log(self, **sizes: Any) -> StateLog:
        heads = self.heads._asdict()
        return StateLog.allocate(**heads, channel_decay=self.has_channel_gate, **sizes)

    @abstractmethod
    def stepped_rows(self, batch: Any, rows: int) -> npt.NDArray[np.bool_]:
        """Which of the first `rows` rows of this metadata take a step."""

    def rounding(self) -> dict[str, Any]:
        """Arguments for one call of an op that writes states. By default, it rounds to nearest."""
        return {}

    def _batch(self) -> Any:
        """The layer's metadata, or None in a profile run."""
        by_layer = get_forward_context().attn_metadata
        return by_layer.get(self.prefix) if isinstance(by_layer, dict) else None

    @contextmanager
    def _as_the_batch(self, metadata: Any) -> Iterator[None]:
        """Shows vLLM's own code only a part of the batch."""
        context = get_forward_context()
        whole_batch, context.attn_metadata = context.attn_metadata, {self.prefix: metadata}
        try:
            yield
        finally:
            context.attn_metadata = whole_batch
