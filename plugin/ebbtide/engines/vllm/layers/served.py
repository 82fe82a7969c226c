"""The base of our layers: their choice of kernels, and what the log's upkeep asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ebbtide.engines.common.layers import RecurrentLayer
from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.rules import FallbackReasons, fallback_reasons
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.vllm import api, logger
from ebbtide.engines.vllm.selection import settings_of
from ebbtide.engines.vllm.state_log.plan import LogPlan
from ebbtide.ops.batch import Pools
from ebbtide.ops.log import StateLog

REPLAYSSM_LAYOUT = "--use-replayssm has its own state layout"


class LayerLog(NamedTuple):
    log: StateLog
    layer: int
    rows: Tensor  # the log row of each request that takes a step, in the batch's order
    arrivals: Tensor  # the Mamba-2 step's workspace


class Rounding(TypedDict, total=False):
    """Arguments for one call of an op that writes states. Without them, it rounds to nearest."""

    rand_seed: Tensor
    philox_rounds: int


class ServedLayer(ABC):
    # From vLLM's layer.
    prefix: str
    kv_cache: tuple[Tensor, ...]

    description: RecurrentLayer
    heads: Heads  # the description's
    fallback_reasons: FallbackReasons
    changes_trace = False  # whether torch.compile sees other code than in vLLM's layer
    is_bypassed = False  # whether the model runs some steps without calling the layer
    is_deferred = False
    has_one_slot = False  # whether the log has taken the place of the drafts' blocks
    log: LayerLog | None = None  # set where state writes are deferred

    @abstractmethod
    def _describe(self, dtype: torch.dtype) -> RecurrentLayer:
        """`dtype` is the model's."""

    @abstractmethod
    def _engine_fallback_reasons(self, config: "api.VllmConfig") -> FallbackReasons:
        """The options of vLLM's that rule a part out, whatever our kernels could do."""

    def _choose_kernels(self) -> None:
        """A subclass calls this once vLLM's `__init__` has run."""
        config = api.get_current_vllm_config()
        self.description = self._describe(config.model_config.dtype)
        self.heads = self.description.heads
        self.fallback_reasons = fallback_reasons(
            self.description,
            settings_of(config) or Settings(),
            self._engine_fallback_reasons(config),
            torch.device(api.current_platform.device_type),
            logger,
        )

    @abstractmethod
    def stepped_rows(self, batch: object, rows: int) -> npt.NDArray[np.bool_]:
        """Which of the first `rows` rows of this metadata take a step."""

    def follow_decision(self, decision: LogPlan | str) -> None:
        """Called with the log that this layer will write to, or with why it has none."""
        self.is_deferred = isinstance(decision, LogPlan)
        self.has_one_slot = isinstance(decision, LogPlan) and not decision.keeps_draft_blocks

    def step_detail(self) -> str:
        """What the start-up table adds to the row for this layer's steps."""
        return ""

    def rounding(self) -> Rounding:
        return {}

    def allocate_log(self, layers: int, rows: int, capacity: int, device: torch.device) -> StateLog:
        return StateLog.allocate(
            **self.heads._asdict(),
            layers=layers,
            rows=rows,
            capacity=capacity,
            channel_decay=self.description.family.has_channel_gate,
            split=not self.fallback_reasons.split,
            device=device,
        )

    def _pools(self) -> Pools:
        """They are looked up each time, as weights are, since vLLM may replace them."""
        conv_state, state = self.kv_cache[:2]
        return Pools(state, conv_state, not api.is_conv_state_dim_first(), api.NULL_BLOCK_ID)

    def _batch(self) -> object:
        """The layer's metadata, or None in a profile run."""
        by_layer = api.get_forward_context().attn_metadata
        return by_layer.get(self.prefix) if isinstance(by_layer, dict) else None

    @contextmanager
    def _with_metadata(self, metadata: object) -> Iterator[None]:
        """Swaps the layer's metadata, so that vLLM's own code runs only a part of the batch."""
        context = api.get_forward_context()
        whole_batch, context.attn_metadata = context.attn_metadata, {self.prefix: metadata}
        try:
            yield
        finally:
            context.attn_metadata = whole_batch
