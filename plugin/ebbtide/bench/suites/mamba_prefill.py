"""`ebbtide bench mamba-prefill`: `prefill_mamba` beside vLLM's conv and chunked scan."""

from dataclasses import dataclass
from functools import partial

import torch

from ebbtide import prefill_mamba
from ebbtide.bench import tables
from ebbtide.bench.layers import Check, Layers, calling, layer_count
from ebbtide.bench.peers import mamba_prefill
from ebbtide.bench.suite import Contender, Suite
from ebbtide.bench.suites import prefill
from ebbtide.bench.suites.mamba import MODELS
from ebbtide.bench.targets import Target
from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.checks.mamba_prefill_oracle import expected_in_chunks
from ebbtide.checks.prefill_oracle import error_in_tolerances
from ebbtide.harness.reports import Report

CHUNK_SIZES = (128, 256)  # Released models have both, and vLLM gets the faster.


@dataclass(frozen=True)
class Shape:
    work = "Mamba-2 prefill"
    batch: int
    tokens: int
    heads: int
    dim: int
    dstate: int = 128
    groups: int = 8
    dtype: str = "bfloat16"

    @property
    def traffic(self) -> int:
        """The bytes of x, B, C and the output, and of writing the states."""
        rows = self.heads * self.dim
        each_token = 4 * (rows + self.groups * self.dstate)
        return self.batch * (self.tokens * each_token + 4 * rows * self.dstate)

    def draw(self, device: str, seed: int) -> Arguments:
        """The prompts are new, which spares vLLM a gather of states."""
        a = MambaCase(
            (self.tokens,) * self.batch,
            groups=self.groups,
            group=self.heads // self.groups,
            dim=self.dim,
            dstate=self.dstate,
            dtype=getattr(torch, self.dtype),
            page_padding=0,
            seed=seed,
        ).prefill(device)
        a["state"][1:], a["conv_state"][1:] = 0, 0
        return a | {
            "slots": a["slots"].contiguous(),
            "cu_seqlens": torch.arange(self.batch + 1, device=device).int() * self.tokens,
            "has_initial_state": torch.zeros(self.batch, dtype=torch.bool, device=device),
        }


def trial(shape: Shape, device: str) -> Layers:
    expected = partial(prefill.expected_of, expected_in_chunks)
    check = Check(expected, lambda actual, exact, a: error_in_tolerances(actual, exact) <= 1)
    count = layer_count(shape.traffic, prefill.MAX_LAYERS)
    return Layers(partial(shape.draw, device), check, count)


def tabulate(rows: list[Report]) -> list[tables.Table]:
    def describe(row: Report) -> str:
        suffix = ", fp16" if row["dtype"] == "float16" else ""
        return "{heads}x{dim}x{dstate} / {groups}".format(**row) + suffix

    columns = {**tables.SHARE_OF_CEILING, **prefill.HOST_AND_ERROR}
    return [tables.timings(rows, {"Heads / groups": describe}, columns, prefill.PAIRS)]


CONTENDERS = [
    Contender(tables.OURS, calling(prefill_mamba)),
    *(
        Contender("vLLM", partial(mamba_prefill.vllm, chunk_size=size), f"chunks of {size}")
        for size in CHUNK_SIZES
    ),
]
_LOADS = {(16, 1000): (2.5, 5), (1, 16_000): (2.2, 4), (128, 16): (2.5, 5), (1, 512): (1.5, 3)}
TARGETS = {
    Shape(*load, *model): [Target("vLLM", *target)]
    for model in MODELS
    for load, target in _LOADS.items()
}
SUITE = Suite(
    shapes=[
        *TARGETS,
        Shape(16, 1000, 64, 64, dtype="float16"),
        *(Shape(*load, 8, 64, groups=1) for load in ((16, 1000), (1, 16_000))),  # one of 8 ranks
        Shape(16, 1000, 48, 64, groups=1),  # Granite-4.0-H-Tiny
        Shape(16, 1000, 32, 128, 256, groups=2),  # Falcon-H1-34B
    ],
    quick_shapes=list(TARGETS),
    contenders=lambda shape: CONTENDERS,
    trial=trial,
    targets=lambda outcome: TARGETS.get(outcome.shape, []),
    figures=prefill.host_times,
    tables=tabulate,
    gib_needed=24,
)
