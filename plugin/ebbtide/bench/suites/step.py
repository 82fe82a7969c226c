"""`ebbtide bench`: the GDN step that writes its state, beside vLLM and FlashInfer."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch

from ebbtide import fused_delta_step, recurrent_delta_rule
from ebbtide.bench import tables
from ebbtide.bench.layers import Layers, calling, elementwise, layer_count, state_bytes
from ebbtide.bench.peers import gdn
from ebbtide.bench.suite import Call, Contender, Outcome, Suite
from ebbtide.bench.tables import OURS
from ebbtide.bench.targets import Target
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Arguments
from ebbtide.harness.reports import Report

KEY_HEADS = 16
BATCHES = (1, 16, 128)
LOADS = list(product((1, 4), BATCHES))  # tokens and batch
LAYER_TARGETS = {1: (1.3, 1.8), 16: (1.05, 1.2), 128: (1.0, 1.07)}  # by batch
TIMING_NOISE = 0.01  # Two kernels at the bandwidth limit differ by this much from run to run.


@dataclass(frozen=True)
class Shape:
    work: str  # "recurrence", or "layer" with the conv and the norm
    value_heads: int
    state: str
    tokens: int
    batch: int
    variant: str = ""

    @property
    def op(self) -> Call:
        return fused_delta_step if self.work == "layer" else recurrent_delta_rule

    @property
    def case(self) -> DeltaCase:
        return DeltaCase(
            lengths=(self.tokens,) * self.batch,
            key_heads=KEY_HEADS,
            group=self.value_heads // KEY_HEADS,
            dtype=torch.float16 if self.variant == "fp16" else torch.bfloat16,
            state_dtype=getattr(torch, self.state),
            slot_columns=self.tokens if self.tokens > 1 else 0,
            interleaved=self.variant == "interleaved",
            fp8=self.variant == "FP8 out",
            page_padding=0,
        )

    @property
    def traffic(self) -> int:
        """The state is read once, and written after each token."""
        return state_bytes(self.case) * (1 + self.tokens)

    def draw(self, device: str, seed: int) -> Arguments:
        case = replace(self.case, seed=seed)
        if self.work == "layer":
            return case.step(device)
        a = case.recurrent(device)
        return a | {"state": a["state"].contiguous()}  # FlashInfer is fastest on a dense pool.


def contenders(shape: Shape) -> list[Contender]:
    ours = Contender(OURS, calling(shape.op))
    if shape.work == "layer":
        return [ours, Contender("vLLM", gdn.vllm_layer)]
    flashinfer = Contender("FlashInfer", gdn.flashinfer_recurrence)
    return [ours, Contender("vLLM", gdn.vllm_recurrence), flashinfer]


def trial(shape: Shape, device: str) -> Layers:
    return Layers(partial(shape.draw, device), elementwise(shape.op), layer_count(shape.traffic))


def target(shape: Shape) -> Target:
    if shape.work == "recurrence":
        return Target("FlashInfer", noise=TIMING_NOISE)
    if shape.variant or shape.value_heads == KEY_HEADS:
        return Target("vLLM")
    return Target("vLLM", *LAYER_TARGETS[shape.batch])


def figures(outcome: Outcome[Shape]) -> Report:
    peer, must, goal, _ = target(outcome.shape)
    return {"target": {"peer": peer, "must": must, "goal": goal}}


def describe(row: Report) -> str:
    parts = (
        f"{KEY_HEADS}/{row['value_heads']}",
        tables.STATE_NAMES[row["state"]],
        row.get("variant"),
    )
    return ", ".join(filter(None, parts))


def tabulate(rows: list[Report]) -> list[tables.Table]:
    """One table for each kind of work."""
    works = {row["work"]: [x for x in rows if x["work"] == row["work"]] for row in rows}
    return [
        tables.timings(own, {"Heads": describe}, tables.SHARE_OF_CEILING, f"The GDN {work}:")
        for work, own in works.items()
    ]


_MAIN = product(("layer", "recurrence"), (32, 48), ("float32", "bfloat16"), LOADS)
_OTHERS = [(16, "float32", ""), (32, "float32", "FP8 out"), (32, "float32", "fp16")]
_OTHERS += [(32, "bfloat16", "interleaved")]
SUITE = Suite(
    shapes=[
        *(Shape(work, heads, state, *load) for work, heads, state, load in _MAIN),
        *(Shape("layer", heads, state, *x, kind) for heads, state, kind in _OTHERS for x in LOADS),
    ],
    quick_shapes=[Shape("layer", 32, "float32", *load) for load in LOADS],
    contenders=contenders,
    trial=trial,
    targets=lambda outcome: [target(outcome.shape)],
    figures=figures,
    tables=tabulate,
    gib_needed=20,
)
