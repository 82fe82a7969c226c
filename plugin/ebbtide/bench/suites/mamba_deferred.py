"""`ebbtide bench mamba-deferred`: the deferred Mamba-2 step beside vLLM, over a run of steps."""

from functools import partial

from ebbtide import deferred_mamba_step
from ebbtide.bench import mamba_layer, steps, tables
from ebbtide.bench.layers import state_bytes
from ebbtide.bench.peers import replayssm
from ebbtide.bench.peers.mamba import vllm_layer
from ebbtide.bench.suite import Contender, Suite
from ebbtide.bench.suites import mamba
from ebbtide.bench.suites.step import LOADS
from ebbtide.bench.targets import Target


class Shape(mamba.Shape):
    work = "deferred"

    @property
    def traffic(self) -> int:
        return state_bytes(self.case)


MAMBA = steps.Family(
    draw=mamba_layer.with_slot_per_token,
    exact_step=mamba_layer.exact_step,
    weights=("conv_weight", "conv_bias", "A", "D", "dt_bias"),
    per_token=mamba_layer.PER_TOKEN,
)
CONTENDERS = [
    Contender(tables.OURS, partial(steps.deferred_stack, deferred_mamba_step)),
    Contender("vLLM", partial(steps.stock_stack, MAMBA, vllm_layer)),
    Contender("ReplaySSM", replayssm.mamba_stack),
]
TARGETS: dict[tuple[int, int] | None, list[Target]] = {  # by tokens and batch
    (1, 128): [Target("vLLM", 1.7, 2.0), Target("ReplaySSM", 1.0, 1.15)],
    (4, 128): [Target("vLLM", 3.0, 4.2), Target("ReplaySSM", 1.8, 2.6)],
}
SHAPES = [
    *(Shape(*load, "float32", *model) for model in mamba.MODELS for load in LOADS),
    *(Shape(tokens, 128, "bfloat16") for tokens in (1, 4)),
    *(Shape(tokens, 128, dstate=dstate) for dstate in (96, 256) for tokens in (1, 4)),
]
SUITE = Suite(
    shapes=SHAPES,
    quick_shapes=[shape for shape in SHAPES if shape.target_key in TARGETS],
    contenders=lambda shape: CONTENDERS,
    trial=lambda shape, device: steps.Steps(MAMBA, shape.case, device),
    targets=lambda outcome: TARGETS.get(outcome.shape.target_key, []),
    figures=steps.figures,
    tables=lambda rows: [tables.timings(rows, {"Heads": mamba.describe}, tables.SHARE_OF_CEILING)],
    gib_needed=32,
)
