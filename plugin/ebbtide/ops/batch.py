"""An engine's batch, as the ops that run a layer's steps and prompts in one call take it."""

from typing import NamedTuple

from torch import Tensor

from ebbtide.ops.log import StateLog


class Pools(NamedTuple):
    state: Tensor
    conv_state: Tensor
    columns_first: bool  # the conv's pool is [pool_slots, columns, channels]
    null_slot: int


class StepRows(NamedTuple):
    """The decode and verify sequences, whose tokens come first. Without `slots` there are none."""

    tokens: int = 0
    slots: Tensor | None = None
    cu_seqlens: Tensor | None = None
    num_accepted: Tensor | None = None


class PromptRows(NamedTuple):
    """The prefill sequences. Their tokens follow the steps', and `cu_seqlens` counts from there."""

    tokens: int = 0
    slots: Tensor | None = None
    cu_seqlens: Tensor | None = None
    has_initial_state: Tensor | None = None
    checkpoint_offsets: Tensor | None = None
    checkpoint_slots: Tensor | None = None


NO_STEPS, NO_PROMPTS = StepRows(), PromptRows()
NO_LOG = (None,) * len(StateLog._fields)
