"""`ebbtide bench deferred`: the deferred GDN step beside vLLM's layers, over a run of steps."""

from dataclasses import dataclass
from functools import partial
from itertools import product

from ebbtide import deferred_delta_step, fused_delta_step
from ebbtide.bench import steps, tables
from ebbtide.bench.layers import state_bytes
from ebbtide.bench.peers import gdn, replayssm
from ebbtide.bench.suite import Contender, Suite
from ebbtide.bench.suites import step
from ebbtide.bench.targets import Target
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase


@dataclass(frozen=True)
class Shape:
    work = "deferred"
    tokens: int
    batch: int
    state: str = "float32"
    value_heads: int = 32

    @property
    def case(self) -> DeltaCase:
        return step.Shape("layer", self.value_heads, self.state, self.tokens, self.batch).case

    @property
    def traffic(self) -> int:
        return state_bytes(self.case)


GDN = steps.Family(
    draw=DeltaCase.step,
    exact_step=partial(oracle.expected, fused_delta_step),
    weights=("conv_weight", "norm_weight", "A_log", "dt_bias"),
    per_token=("q", "k", "v", "g", "beta", "z"),
)
CONTENDERS = [
    Contender(tables.OURS, partial(steps.deferred_stack, deferred_delta_step)),
    Contender("vLLM", partial(steps.stock_stack, GDN, partial(gdn.vllm_layer, keep_input=True))),
    Contender("ReplaySSM", replayssm.gdn_stack),
]
TARGETS = {
    Shape(tokens=1, batch=1): [Target("vLLM", 1.2, 1.6)],
    Shape(tokens=1, batch=128): [Target("vLLM", 1.7, 2.0), Target("ReplaySSM", 1.05, 1.2)],
    Shape(tokens=4, batch=1): [Target("vLLM", 1.2, 1.6)],
    Shape(tokens=4, batch=128): [Target("vLLM", 3.0, 4.2)],
}
SUITE = Suite(
    shapes=[
        *(Shape(*load) for load in product((1, 4), (1, 4, 16, 64, 128, 512))),
        *(Shape(*load) for load in product((2, 8), step.BATCHES)),
        *(Shape(*load, "bfloat16") for load in step.LOADS),
        *(Shape(tokens, 128, value_heads=48) for tokens in (1, 4)),
    ],
    quick_shapes=list(TARGETS),
    contenders=lambda shape: CONTENDERS,
    trial=lambda shape, device: steps.Steps(GDN, shape.case, device),
    targets=lambda outcome: TARGETS.get(outcome.shape, [Target("vLLM")]),
    figures=steps.figures,
    tables=lambda rows: [tables.timings(rows, {"Heads": step.describe}, tables.SHARE_OF_CEILING)],
    gib_needed=44,
)
