"""A Mamba-2 layer's steps and prompts in one call, for an adapter that runs outside a graph.

It is `deferred_mamba_step` and then `prefill_mamba`, whose arguments mean the same here. It takes
tensors as an engine holds them, so that the host makes no views.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ebbtide.ops.batch import NO_LOG, Pools, PromptRows, StepRows
from ebbtide.ops.library import register_reference
from ebbtide.ops.log import StateLog
from ebbtide.reference import mamba_batch as reference

register_reference("_mamba_batch", reference.mamba_batch)


class Weights(NamedTuple):
    groups: int
    conv_weight: Tensor
    conv_bias: Tensor | None
    A: Tensor
    D: Tensor | None
    dt_bias: Tensor | None


def mamba_batch(
    out: Tensor,
    projected: Tensor,
    pools: Pools,
    weights: Weights,
    steps: StepRows,
    prompts: PromptRows,
    log: StateLog | None = None,
    layer: int = 0,
    log_rows: Tensor | None = None,
    arrivals: Tensor | None = None,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
) -> None:
    """Fills `out`, `[tokens, heads * dim]`, from `[tokens, z | x | B | C | dt]`, which may lack z.

    Steps need the log and `arrivals`. `log_rows` may be longer than `steps.slots`.
    """
    torch.ops.ebbtide._mamba_batch.default(
        *(out, projected, *pools, *weights, *steps, *prompts, *(log or NO_LOG)),
        *(layer, log_rows, arrivals, rand_seed, philox_rounds),
    )
