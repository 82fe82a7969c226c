"""A GDN or KDA layer's steps and prompts in one call, for an adapter that runs outside a graph.

It is `fused_delta_step` or `deferred_delta_step`, and then `prefill_delta_rule`, whose arguments
mean the same here. It takes tensors as an engine holds them, so that the host makes no views.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ebbtide.ops.batch import NO_LOG, Pools, PromptRows, StepRows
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
    algorithm: Literal["auto", "chunked", "recurrent"] = "auto",
) -> None:
    """Fills `out`, `[tokens, value_heads, V]`. `log_rows` may be longer than `steps.slots`."""
    torch.ops.ebbtide._delta_batch.default(
        out,
        *inputs,
        *pools,
        *weights,
        *steps,
        *prompts,
        algorithm,
        *(log or NO_LOG),
        log_rows,
        layer,
    )
