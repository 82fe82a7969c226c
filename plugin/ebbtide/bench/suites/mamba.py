"""`ebbtide bench mamba`: `selective_state_update` beside vLLM's and FlashInfer's."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from ebbtide import selective_state_update
from ebbtide.bench import tables
from ebbtide.bench.layers import Layers, calling, elementwise, layer_count, state_bytes
from ebbtide.bench.peers import mamba
from ebbtide.bench.suite import Contender, Outcome, Suite
from ebbtide.bench.suites.step import LOADS
from ebbtide.bench.tables import OURS
from ebbtide.bench.targets import Target
from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.harness.reports import Report

GROUPS = 8
MODELS = ((64, 64), (96, 80))  # The heads and head size of Nemotron-3-Nano-30B and -4B.
ALGORITHMS = ("simple", "vertical", "horizontal")
TARGETS = {  # by tokens and batch, over the faster peer
    (1, 16): (1.0, 1.04),
    (1, 128): (1.0, 1.04),
    (4, 1): (1.1, 1.4),
    (4, 16): (1.0, 1.07),
    (4, 128): (1.0, 1.07),
}


@dataclass(frozen=True)
class Shape:
    work = "update"
    tokens: int
    batch: int
    state: str = "float32"
    heads: int = 64
    dim: int = 64
    dstate: int = 128

    @property
    def case(self) -> MambaCase:
        return MambaCase(
            lengths=(self.tokens,) * self.batch,
            groups=GROUPS,
            group=self.heads // GROUPS,
            dim=self.dim,
            dstate=self.dstate,
            state_dtype=getattr(torch, self.state),
            slot_columns=self.tokens if self.tokens > 1 else 0,
            page_padding=0,
        )

    @property
    def traffic(self) -> int:
        """The state is read once, and written after each token."""
        return state_bytes(self.case) * (1 + self.tokens)

    @property
    def target_key(self) -> tuple[int, int] | None:
        """Only the released models' state has targets."""
        is_released = (self.state, self.dstate) == ("float32", 128)
        return (self.tokens, self.batch) if is_released else None

    def draw(self, device: str, seed: int) -> Arguments:
        a = replace(self.case, seed=seed).update(device)
        return a | {"dst_state_batch_indices": a["state_batch_indices"]}  # vLLM always passes it.


def trial(shape: Shape, device: str) -> Layers:
    check = elementwise(selective_state_update)
    return Layers(partial(shape.draw, device), check, layer_count(shape.traffic))


def targets(outcome: Outcome[Shape]) -> list[Target]:
    key = outcome.shape.target_key
    return [Target(outcome.fastest("vLLM", "FlashInfer"), *TARGETS[key])] if key in TARGETS else []


def describe(row: Report) -> str:
    return "{heads}x{dim}x{dstate}, ".format(**row) + tables.STATE_NAMES[row["state"]]


def tabulate(rows: list[Report]) -> list[tables.Table]:
    forced = {name: partial(tables.time_cell, f"{OURS} {name}") for name in ALGORITHMS}
    without_peers: list[Report] = [
        row | {"speed_up": {}, "targets": [], "status": None} for row in rows
    ]
    return [
        tables.timings(rows, {"Heads": describe}, tables.SHARE_OF_CEILING),
        tables.timings(without_peers, {"Heads": describe}, forced, "With each algorithm forced:"),
    ]


CONTENDERS = [
    Contender(OURS, calling(selective_state_update)),
    *(Contender(f"{OURS} {x}", calling(selective_state_update, algorithm=x)) for x in ALGORITHMS),
    Contender("vLLM", lambda a: partial(mamba.vllm_update, a)),
    Contender("FlashInfer", mamba.flashinfer_update),
]
SHAPES = [
    *(Shape(*load, "float32", *model) for model in MODELS for load in LOADS),
    *(Shape(*load, "bfloat16") for load in LOADS),
    *(Shape(*load, dstate=dstate) for dstate in (96, 256) for load in LOADS),
]
SUITE = Suite(
    shapes=SHAPES,
    quick_shapes=[shape for shape in SHAPES if shape.target_key in TARGETS],
    contenders=lambda shape: CONTENDERS,
    trial=trial,
    targets=targets,
    tables=tabulate,
    gib_needed=24,
)
