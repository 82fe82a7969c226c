"""`ebbtide bench sglang`: what the SGLang adapter runs, beside the kernels that it replaces."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ebbtide import fused_delta_step, selective_state_update
from ebbtide.bench import mamba_layer, tables
from ebbtide.bench.layers import (
    Check,
    Layers,
    calling,
    elementwise,
    error_in_used_slots,
    layer_count,
    state_bytes,
)
from ebbtide.bench.steps import with_one_slot
from ebbtide.bench.suite import Contender, Outcome, Suite
from ebbtide.bench.suites import prefill
from ebbtide.bench.suites.step import LOADS
from ebbtide.bench.targets import Target
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.harness.reports import Report

PEER = "SGLang"
PROMPTS = ((512, 1), (8192, 1), (1024, 8))  # tokens and batch
# These are the layers of Qwen3.5-9B, Kimi-Linear and Nemotron-3-Nano-30B.
CASES: dict[str, DeltaCase | MambaCase] = {
    "GDN": DeltaCase(key_heads=16, conv_channels_first=True),
    "KDA": DeltaCase(key_heads=32, group=1, decay="channel", gate="sigmoid"),
    "Mamba-2": MambaCase(groups=8, group=8, dim=64, conv_channels_first=True),
}


@dataclass(frozen=True)
class Shape:
    family: str
    tokens: int
    batch: int
    state: str = "float32"

    @property
    def phase(self) -> str:
        return {1: "decode", 4: "verify"}.get(self.tokens, "prefill")

    @property
    def work(self) -> str:
        return f"{self.family} {self.phase}"

    @property
    def case(self) -> DeltaCase | MambaCase:
        lengths, dtype = (self.tokens,) * self.batch, getattr(torch, self.state)
        return replace(CASES[self.family], lengths=lengths, state_dtype=dtype)

    @property
    def prompts(self) -> prefill.Shape:
        heads = self.case.state_shape[0]
        return prefill.Shape(self.family, self.batch, self.tokens, heads // self.case.group, heads)

    @property
    def traffic(self) -> int:
        return self.prompts.traffic if self.phase == "prefill" else 2 * state_bytes(self.case)

    @property
    def verified_layers(self) -> int:
        """SGLang's snapshots for a whole model wouldn't fit at a large batch."""
        return 24 if self.batch < 64 else 6

    def draw(self, device: str, seed: int) -> Arguments:
        """A step's arguments. SGLang keeps each pool in a dense tensor of its own."""
        case = replace(self.case, seed=seed)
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
        if "conv_state" in a:
            a["conv_state"] = a["conv_state"].clone(memory_format=torch.preserve_format)
        return a


def contenders(shape: Shape) -> list[Contender]:
    from ebbtide.bench.peers import sglang, sglang_verify
    from ebbtide.engines.sglang.layers import mamba

    if shape.phase == "prefill":
        return [prefill.OUR_PREFILL, Contender(PEER, sglang.prefill)]
    if shape.phase == "verify":
        model = partial(sglang_verify.Model, shape.family, layers=shape.verified_layers)
        ours = Contender(tables.OURS, lambda a: sglang_verify.ours(model(a)))
        return [ours, Contender(PEER, lambda a: sglang_verify.stock(model(a)))]
    if shape.family == "Mamba-2":
        ours = Contender(tables.OURS, partial(sglang.mamba_decode, update=mamba.update))
        return [ours, Contender(PEER, sglang.mamba_decode)]
    theirs = sglang.gdn_decode if shape.family == "GDN" else sglang.kda_decode
    return [Contender(tables.OURS, calling(fused_delta_step)), Contender(PEER, theirs)]


def trial(shape: Shape, device: str) -> Layers:
    draw, is_mamba = partial(shape.draw, device), shape.family == "Mamba-2"
    if shape.phase == "prefill":
        # SGLang caches a batch's chunks by this tensor, with host work that a graph can't capture.
        layers = prefill.trial(shape.prompts, device)
        layers.shared = ("cu_seqlens",)
        return layers
    if shape.phase == "decode":
        check = elementwise(selective_state_update if is_mamba else fused_delta_step)
        return Layers(draw, check, layer_count(2 * shape.traffic))

    def in_tolerance(actual: Tensor, exact: Tensor, a: Arguments) -> bool:
        """A result is rounded once to its own type, and the log's entries once to fp16."""
        limit = (torch.finfo(actual.dtype).eps + torch.finfo(torch.float16).eps) / 2
        return error_in_used_slots(actual, exact) <= limit

    # With every draft accepted, a verify and its commit are a plain step.
    exact = mamba_layer.exact_step if is_mamba else partial(oracle.expected, fused_delta_step)
    return Layers(draw, Check(exact, in_tolerance), 1, layers_per_call=shape.verified_layers)


def targets(outcome: Outcome[Shape]) -> list[Target]:
    from ebbtide.engines.sglang.layers import mamba

    shape = outcome.shape
    if shape.work == "Mamba-2 decode" and shape.batch < mamba.LEAST_DECODES:
        return []  # The adapter leaves this to SGLang.
    if (shape.work, shape.batch) == ("Mamba-2 verify", 128):
        return [Target(PEER, 1, 2.0)]
    return [Target(PEER, 1, 1.5 if shape.batch == 1 else None)]


def tabulate(rows: list[Report]) -> list[tables.Table]:
    shape = {"Work": lambda row: f"{row['work']}, {tables.STATE_NAMES[row['state']]}"}
    return [tables.timings(rows, shape, tables.SHARE_OF_CEILING)]


SHAPES = [
    *(Shape(family, *load) for family in CASES for load in LOADS),
    *(Shape("GDN", *load, "bfloat16") for load in LOADS),
    *(Shape(family, *load) for family in ("GDN", "KDA") for load in PROMPTS),
]
SUITE = Suite(
    shapes=SHAPES,
    quick_shapes=SHAPES,
    contenders=contenders,
    trial=trial,
    targets=targets,
    tables=tabulate,
    gib_needed=24,
    engine=PEER,
)
