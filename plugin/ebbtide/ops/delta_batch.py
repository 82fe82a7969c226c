"""A GDN or KDA layer's steps and prompts in one call, for an adapter that runs outside a graph.

It is `fused_delta_step` or `deferred_delta_step`, and then `prefill_delta_rule`, whose arguments
mean the same here. It takes tensors as an engine holds them, so that the host makes no views.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ebbtide.ops.library import register_reference
from ebbtide.ops.log import StateLog
from ebbtide.reference import delta_batch as reference

register_reference("_delta_batch", reference.delta_batch)


class Packed(NamedTuple):
    """A layer's input projections. If `beta` or `z` is given, the packed rows don't hold it."""

    qkv: Tensor  # [tokens, q | k | v | z]
    gates: Tensor  # [tokens, beta | g]
    beta: Tensor | None = None
    z: Tensor | None = None
    interleaved: bool = False  # Qwen3-Next's layout, in which a row is grouped by key head


class Pools(NamedTuple):
    state: Tensor
    conv_state: Tensor
    columns_first: bool  # the conv's pool is [pool_slots, columns, channels]
    null_slot: int


class Weights(NamedTuple):
    key_heads: int
    conv_weight: Tensor  # [channels, 1, width]
    conv_bias: Tensor | None
    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None
    beta_scale: float
    norm_weight: Tensor
    norm_eps: float
    sigmoid_gate: bool
    out_scale: Tensor | None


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
    algorithm: Literal["auto", "chunked", "recurrent"] = "auto"


NO_STEPS, NO_PROMPTS = StepRows(), PromptRows()
_NO_LOG = (None,) * len(StateLog._fields)


def delta_batch(
    out: Tensor,
    inputs: Packed,
    pools: Pools,
    weights: Weights,
    steps: StepRows,
    prompts: PromptRows,
    log: StateLog | None = None,
    layer: int = 0,
    log_rows: Tensor | None = None,
) -> None:
    """Fills `out`, `[tokens, value_heads, V]`. `log_rows` may be longer than `steps.slots`."""
    torch.ops.ebbtide._delta_batch.default(
        out, *inputs, *pools, *weights, *steps, *prompts, *(log or _NO_LOG), log_rows, layer
    )
