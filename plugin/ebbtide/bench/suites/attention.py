"""`ebbtide bench attention`: `paged_attention` beside FlashAttention-3 and -4, and XQA."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ebbtide import AttentionPlan, paged_attention
from ebbtide.bench import tables
from ebbtide.bench.layers import (
    PEER_FP8_ERROR,
    Check,
    Layers,
    calling,
    error_in_used_slots,
    layer_count,
)
from ebbtide.bench.peers import attention
from ebbtide.bench.suite import Contender, Graph, Outcome, Suite
from ebbtide.bench.tables import OURS
from ebbtide.bench.targets import FAILED, Target
from ebbtide.checks import attention_oracle as oracle
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.draw import Arguments
from ebbtide.harness.reports import Report
from ebbtide.ops.attention import MAX_DECODE_TOKENS

FA4, FA3, XQA = "FA4", "FA3", "XQA"
# FlashAttention either chooses how to split the keys, or gets vLLM's count for CUDA graphs.
SPLITS = {"": 0, "32 splits": 32}
DECODE_LAPS = 4  # With several laps, writing back the flushed L2 counts for little.
# These are query heads, KV heads and head size.
NEMOTRON_H, NEMOTRON_3, QWEN_27B, QWEN_NEXT = (32, 8, 128), (32, 2, 128), (24, 4, 256), (16, 2, 256)
GRANITE = (32, 8, 64)
# These are batch, new tokens and keys.
LARGE_STEPS = [(64, 1, 8192), (64, 4, 8192), (64, 8, 8192)]
ONE_LONG, MIXED = (1, 1, 32_768), (64, 1, 131_072)
SHORT_STEPS, SHORT_PREFILLS = [(1, 1, 512), (128, 1, 256)], [(1, 512, 512), (8, 1024, 1024)]
LONG_PREFILLS = [(1, 8192, 8192), (1, 2048, 32_768)]
# The must and the goal over the fastest peer. A large step's goal is a share of the ceiling.
LARGE_STEP_MUST, CEILING_GOAL = 0.98, 0.95
TARGETS = {
    **dict.fromkeys((ONE_LONG, MIXED), (1.0, 1.25)),
    **dict.fromkeys(SHORT_STEPS, (1.0, 1.15)),
    **dict.fromkeys(SHORT_PREFILLS, (1.0, 1.2)),
}
LONG_PREFILL_TARGETS = {256: (1.3, 1.6), 128: (1.05, 1.3)}  # by head size


@dataclass(frozen=True)
class Shape:
    batch: int
    tokens: int
    context: int
    heads: int
    kv_heads: int
    head_size: int
    mixed: bool = False  # Only one sequence has `context` keys, and the others 512 to 4,096.

    @property
    def work(self) -> str:
        if self.tokens > MAX_DECODE_TOKENS:
            return "prefill"
        return "verify" if self.tokens > 1 else "decode"

    @property
    def contexts(self) -> list[int]:
        short = [512 * (1 + index % 8) for index in range(self.batch - 1)]
        return [self.context, *short] if self.mixed else [self.context] * self.batch

    @property
    def traffic(self) -> int:
        return sum(self.contexts) * self.kv_heads * 2 * self.head_size

    @property
    def operations(self) -> int:
        """The FLOPs of both products, over the keys that the causal mask leaves."""
        hidden = self.tokens * (self.tokens - 1) // 2
        pairs = sum(self.tokens * context - hidden for context in self.contexts)
        return 4 * pairs * self.heads * self.head_size

    def draw(self, device: str, seed: int) -> Arguments:
        return AttentionCase(
            tuple((self.tokens, context) for context in self.contexts),
            kv_heads=self.kv_heads,
            group=self.heads // self.kv_heads,
            head_size=self.head_size,
            page_size=64,
            poisoned=False,
            seed=seed,
        ).draw(device)


def contenders(shape: Shape) -> Iterator[Contender]:
    yield Contender(OURS, calling(paged_attention))
    for setting, splits in list(SPLITS.items())[: 1 if shape.work == "prefill" else None]:
        yield Contender(FA4, partial(attention.flash_attention_4, splits), setting)
        yield Contender(FA3, partial(attention.flash_attention_3, splits), setting)
    if shape.work != "prefill":
        yield Contender(XQA, attention.xqa)


class PlannedLayers(Layers):
    """Our layers share a plan, as in the engines. The first of them makes it, and that is timed."""

    def graph(self, contender: Contender) -> Graph:
        graph, plan = super().graph(contender), AttentionPlan()
        if not contender.is_ours:
            return graph
        calls: Sequence[Callable[..., object]] = graph.calls
        return Graph([partial(call, plan=plan) for call in calls])


def trial(shape: Shape, device: str) -> Layers:
    def in_tolerance(out: Tensor, exact: Tensor, a: Arguments) -> bool:
        is_close = error_in_used_slots(out, exact) <= PEER_FP8_ERROR
        return is_close and oracle.error_in_tolerances(a, exact) <= 1

    check = Check(lambda a: {"out": oracle.expected(a)[0]}, in_tolerance, PEER_FP8_ERROR)
    most, laps = (8, 1) if shape.work == "prefill" else (32, DECODE_LAPS)
    count, lengths = layer_count(shape.traffic, most), ("seq_lens", "cu_seqlens")
    return PlannedLayers(partial(shape.draw, device), check, count, laps, shared=lengths)


def targets(outcome: Outcome[Shape]) -> list[Target]:
    shape, peer = outcome.shape, outcome.fastest(FA4, FA3, XQA)
    load = shape.batch, shape.tokens, shape.context
    if load in LARGE_STEPS:
        if peer not in outcome.best:
            return [Target(peer, LARGE_STEP_MUST)]
        goal = outcome.time(peer) / (outcome.floor / CEILING_GOAL)
        return [Target(peer, LARGE_STEP_MUST, round(goal, 2))]
    long = LONG_PREFILL_TARGETS.get(shape.head_size) if load in LONG_PREFILLS else None
    return [Target(peer, *each) for each in (TARGETS.get(load), long) if each]


def figures(outcome: Outcome[Shape]) -> Report:
    """A row also fails if our error is much larger than FlashAttention-4's."""
    theirs = [error for each, error in outcome.errors.items() if each.name == FA4]
    ratio = outcome.errors[outcome.best[OURS].contender] / min(theirs) if theirs else None
    return {
        "teraflops": round(outcome.shape.operations / outcome.time(OURS) / 1e6, 1),
        "error_ratio": ratio and round(ratio, 3),
        **(FAILED if ratio and ratio > oracle.PEER_ERROR_RATIO else {}),
    }


def tabulate(rows: list[Report]) -> list[tables.Table]:
    def describe(row: Report) -> str:
        heads = "{heads}/{kv_heads}/{head_size}, {context:,} keys".format(**row)
        return heads + ", mixed" * row["mixed"]

    def rate(row: Report) -> str:
        if row["work"] == "prefill":
            return f"{row['teraflops']:,.0f} TFLOP/s"
        return f"{row['share_of_ceiling']:.0%} of ceiling"

    def error(row: Report) -> str:
        return f"{row['error_ratio']:.2f}" if row["error_ratio"] else ""

    note = "The error is against float64, as a multiple of FA4's."
    return [tables.timings(rows, {"Heads": describe}, {"Rate": rate, "Error": error}, note)]


def _shapes(*models: tuple[int, int, int]) -> list[Shape]:
    loads = (*LARGE_STEPS, ONE_LONG, MIXED, *SHORT_STEPS, *SHORT_PREFILLS, *LONG_PREFILLS)
    return [Shape(*load, *model, mixed=load == MIXED) for load in loads for model in models]


SUITE = Suite(
    shapes=_shapes(QWEN_27B, QWEN_NEXT, NEMOTRON_H, NEMOTRON_3, GRANITE),
    quick_shapes=_shapes(QWEN_27B, NEMOTRON_H),
    contenders=contenders,
    trial=trial,
    targets=targets,
    figures=figures,
    tables=tabulate,
    gib_needed=24,
    only_reads=True,
)
