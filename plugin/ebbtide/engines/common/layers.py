"""What a recurrent layer is, in terms that no engine owns.

An adapter describes each of its engine's layers in these terms. `rules.py` then decides which of
the layer's parts ebbtide serves, and `table.py` reports that.
"""

from typing import Literal, NamedTuple

import torch

from ebbtide.engines.common.projections import Heads

Kernels = Literal["delta", "wide delta", "mamba", "mamba prefill"]


class Family(NamedTuple):
    """Layers that share a recurrence, and so its kernels and settings."""

    label: str
    kernels: Kernels
    step_switch: str  # the setting for decode and verify
    prefill_switch: str | None  # None if ebbtide has no prefill for the family
    has_channel_gate: bool = False  # a decay for each key channel, and not one for the head
    prefill_kernels: Kernels | None = None  # where the prefill has a self-check of its own


GDN = Family("GDN", "delta", "gdn_decode", "gdn_prefill")
KDA = Family("KDA", "delta", "kda_decode", "kda_prefill", has_channel_gate=True)
MAMBA = Family("Mamba-2", "mamba", "mamba_decode", "mamba_prefill", prefill_kernels="mamba prefill")


class RecurrentLayer(NamedTuple):
    """A layer's shard on this rank."""

    family: Family
    heads: Heads
    dtype: torch.dtype  # of its activations
    pool_dtypes: tuple[torch.dtype, ...]  # of its conv histories and its states
    conv_width: int
    conv_activation: str
    drafts: int = 0  # the most that a kernel with the conv fused in has to verify in one step
