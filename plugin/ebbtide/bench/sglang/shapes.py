"""The steps that are timed, with SGLang's layouts, and their targets on an H100."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch

from ebbtide import fused_delta_step, selective_state_update
from ebbtide.bench.mamba_deferred.layers import with_one_slot
from ebbtide.bench.prefill import shapes as prefill_shapes
from ebbtide.bench.shapes import BATCHES, State
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase

FAMILIES = ("GDN", "KDA", "Mamba-2")
VERIFIED_TOKENS = 4
PROMPTS = ((512, 1), (8192, 1), (1024, 8))  # tokens and batch


@dataclass(frozen=True)
class Shape:
    family: str
    tokens: int
    batch: int
    state: State = "float32"

    @property
    def work(self) -> str:
        phase = {1: "decode", VERIFIED_TOKENS: "verify"}.get(self.tokens, "prefill")
        return f"{self.family} {phase}"

    @property
    def decode_op(self) -> Callable[..., torch.Tensor]:
        return selective_state_update if self.family == "Mamba-2" else fused_delta_step

    @property
    def goal(self) -> float | None:
        if self.batch == 1:
            return 1.5
        return 2.0 if (self.work, self.batch) == ("Mamba-2 verify", 128) else None

    def case(self, seed: int = 0) -> DeltaCase | MambaCase:
        """Of Qwen3.5-9B, Kimi-Linear or Nemotron-3-Nano-30B."""
        lengths, dtype = (self.tokens,) * self.batch, getattr(torch, self.state)
        if self.family == "Mamba-2":
            return MambaCase(
                lengths,
                groups=8,
                group=8,
                dim=64,
                conv_channels_first=True,
                state_dtype=dtype,
                seed=seed,
            )
        if self.family == "KDA":
            return DeltaCase(
                lengths, key_heads=32, group=1, decay="channel", gate="sigmoid", seed=seed
            )
        return DeltaCase(
            lengths, key_heads=16, conv_channels_first=True, state_dtype=dtype, seed=seed
        )

    def prompts(self) -> prefill_shapes.Shape:
        if self.family == "GDN":
            return prefill_shapes.Shape("GDN", self.batch, self.tokens, 16, 32)
        return prefill_shapes.Shape("KDA", self.batch, self.tokens, 32, 32)

    def draw(self, device: str, seed: int) -> Arguments:
        case = self.case(seed)
        a: Arguments
        if isinstance(case, DeltaCase):
            a = case.step(device)
        elif self.tokens == 1:
            a = case.update(device) | {"pad_slot_id": -1}
        else:
            a = with_one_slot(case, device)
        if self.family == "KDA":
            a["dt_bias"] = a["dt_bias"].float()
        dense = ("state", "slots", "state_batch_indices", "g", "beta")
        a |= {name: a[name].contiguous() for name in dense if name in a}
        if "conv_state" in a:  # each pool is a tensor of its own
            a["conv_state"] = a["conv_state"].clone(memory_format=torch.preserve_format)
        return a


def all_shapes() -> list[Shape]:
    steps = list(product((1, VERIFIED_TOKENS), BATCHES))
    wide = [Shape(family, *step) for family in FAMILIES for step in steps]
    narrow = [Shape("GDN", *step, "bfloat16") for step in steps]
    return wide + narrow + [Shape(family, *load) for family in ("GDN", "KDA") for load in PROMPTS]
