"""`ebbtide bench olmo`: the deferred step beside vLLM's decode, for OLMo Hybrid's GDN layer."""

from dataclasses import dataclass
from functools import partial

from ebbtide import deferred_delta_step
from ebbtide.bench import steps, tables
from ebbtide.bench.layers import state_bytes
from ebbtide.bench.peers import gdn
from ebbtide.bench.suite import Contender, Suite
from ebbtide.bench.suites.deferred import GDN
from ebbtide.bench.targets import Target
from ebbtide.checks.delta_cases import DeltaCase


@dataclass(frozen=True)
class Shape:
    work = "deferred"
    tokens: int
    batch: int
    heads: int = 30

    @property
    def case(self) -> DeltaCase:
        lengths = (self.tokens,) * self.batch
        return DeltaCase(
            lengths, key_heads=self.heads, group=1, key_dim=96, value_dim=192, page_padding=0
        )

    @property
    def traffic(self) -> int:
        return state_bytes(self.case)


OLMO = GDN._replace(adjust=lambda a: a | {"beta_scale": 2.0, "A_log": a["A_log"].to(a["q"].dtype)})
CONTENDERS = [  # ReplaySSM refuses a scaled beta.
    Contender(tables.OURS, partial(steps.deferred_stack, deferred_delta_step)),
    Contender("vLLM", partial(steps.stock_stack, OLMO, gdn.olmo_decode)),
]
TARGETS = {Shape(1, 1): [Target("vLLM", 1.0, 1.3)], Shape(1, 128): [Target("vLLM", 1.4, 1.7)]}
SUITE = Suite(
    shapes=[Shape(1, batch) for batch in (1, 16, 128)],
    quick_shapes=list(TARGETS),
    contenders=lambda shape: CONTENDERS,
    trial=lambda shape, device: steps.Steps(OLMO, shape.case, device),
    targets=lambda outcome: TARGETS.get(outcome.shape, []),
    figures=steps.figures,
    tables=lambda rows: [
        tables.timings(rows, {"Heads": "{0[heads]}".format}, tables.SHARE_OF_CEILING)
    ],
    gib_needed=8,
)
