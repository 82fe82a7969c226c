"""The prompts that are timed, and the speed that each has to reach on an H100."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Arguments
from ebbtide.reference.delta import unit_length

HEAD_DIM = 128
# The mean log decay of a token, for GDN.
GDN_DECAYS = {"weak": -0.004, "strong": -2.0}
# dt_bias, for KDA. The weak one gives about -0.02 a token, and the strong one about -4.
KDA_BIASES = {"weak": -6.0, "strong": 2.0}


@dataclass(frozen=True)
class Shape:
    work: Literal["GDN", "KDA"]
    batch: int
    tokens: int
    key_heads: int
    value_heads: int
    decay: Literal["weak", "strong"] = "weak"

    @property
    def traffic(self) -> int:
        """The bytes of q, k, v, KDA's g and the output, and of the states both ways."""
        rows = 2 * self.key_heads + (3 if self.work == "KDA" else 2) * self.value_heads
        return self.batch * HEAD_DIM * (2 * rows * self.tokens + 8 * self.value_heads * HEAD_DIM)

    def draw(self, device: str, seed: int) -> Arguments:
        """As the peer takes them: GDN's are normalised and gated ahead, and KDA's are raw."""
        kda = self.work == "KDA"
        a = DeltaCase(
            (self.tokens,) * self.batch,
            key_heads=self.key_heads,
            group=self.value_heads // self.key_heads,
            decay="bounded" if kda else "head",
            raw_gates=kda,
            page_padding=0,
            seed=seed,
        ).prefill(device)
        a |= {name: a[name].contiguous() for name in ("q", "k", "v", "g", "beta", "state", "slots")}
        a["cu_seqlens"] = (
            torch.arange(self.batch + 1, dtype=torch.int32, device=device) * self.tokens
        )
        if kda:
            bias = torch.full_like(a["dt_bias"], KDA_BIASES[self.decay], dtype=torch.float32)
            return a | {"A_log": torch.zeros_like(a["A_log"]), "dt_bias": bias}
        a |= {name: unit_length(a[name].float()).bfloat16() for name in "qk"}
        return a | {"g": a["g"] * (GDN_DECAYS[self.decay] / a["g"].mean()), "l2_norm": False}


# The speed-up that is a must, and the goal.
_TARGETS = {
    Shape("GDN", 1, 512, 16, 32): (1.2, 2.5),
    **{Shape("GDN", 1, 8192, *h): (1.0, 1.5) for h in ((4, 8), (16, 16), (16, 32), (16, 48))},
    Shape("GDN", 8, 1024, 16, 32): (1.0, 1.25),
    Shape("KDA", 1, 8192, 32, 32): (1.1, 2.0),
    Shape("KDA", 8, 1024, 32, 32): (1.1, 2.0),
}
TARGETS = {
    each: target
    for shape, target in _TARGETS.items()
    for each in (shape, replace(shape, decay="strong"))
}
REPORTED = [
    *(Shape("GDN", 1, 32_768, *heads) for heads in ((2, 8), (16, 32))),
    *(Shape("GDN", *load, 16, 32) for load in ((1, 64), (1, 2048), (4, 2048), (64, 32))),
    *(Shape("KDA", *load, 32, 32) for load in ((1, 512), (64, 32))),
]
