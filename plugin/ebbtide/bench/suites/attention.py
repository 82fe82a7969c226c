"""`ebbtide bench attention`: `paged_attention` beside FlashAttention-3 and -4, and XQA."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ebbtide import paged_attention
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
from ebbtide.bench.suite import Call, Contender, Outcome, Suite
from ebbtide.bench.tables import OURS
from ebbtide.bench.targets import FAILED, Target
from ebbtide.checks import attention_oracle as oracle
from ebbtide.checks.attention_cases import FLOAT8, AttentionCase
from ebbtide.checks.draw import Arguments
from ebbtide.harness.reports import Report
from ebbtide.ops.attention import MAX_DECODE_TOKENS

FA3_FP8, FA3_BF16, FA4, XQA, AS_DECODE = "FA3 FP8", "FA3 bf16", "FA4", "XQA", "ebbtide, one token"
# FlashAttention either chooses how to split the keys, or gets vLLM's count for CUDA graphs.
SPLITS = {"": 0, "32 splits": 32}
DECODE_LAPS = 4  # With several laps, writing back the flushed L2 counts for little.
PREFILL_TARGETS = {256: Target(FA3_BF16, 1.15, 1.55), 128: Target(FA3_FP8, 1.05, 1.5)}
# These are query heads, KV heads and head size.
NEMOTRON_H, NEMOTRON_3, QWEN_27B, QWEN_NEXT = (32, 8, 128), (32, 2, 128), (24, 4, 256), (16, 2, 256)
GRANITE = (32, 8, 64)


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
        for name, dtype in ((FA3_FP8, FLOAT8), (FA3_BF16, torch.bfloat16)):
            yield Contender(name, partial(attention.flash_attention_3, dtype, splits), setting)
        yield Contender(FA4, partial(attention.flash_attention_4, splits), setting)
    if shape.work != "prefill":
        yield Contender(XQA, attention.xqa)
    if shape.work == "verify":
        yield Contender(AS_DECODE, _last_tokens, checked=False)


def _last_tokens(a: Arguments) -> Call:
    """Our decode on the same cache, which verify's goal is measured from."""
    last = slice(a["max_query_len"] - 1, None, a["max_query_len"])
    decode = {"q": a["q"][last], "out": a["out"][last], "cu_seqlens": None}
    return partial(paged_attention, **a | decode)


def trial(shape: Shape, device: str) -> Layers:
    def in_tolerance(out: Tensor, exact: Tensor, a: Arguments) -> bool:
        is_close = error_in_used_slots(out, exact) <= PEER_FP8_ERROR
        return is_close and oracle.error_in_tolerances(a, exact) <= 1

    check = Check(lambda a: {"out": oracle.expected(a)[0]}, in_tolerance, PEER_FP8_ERROR)
    most, laps = (8, 1) if shape.work == "prefill" else (32, DECODE_LAPS)
    return Layers(partial(shape.draw, device), check, layer_count(shape.traffic, most), laps)


def targets(outcome: Outcome[Shape]) -> list[Target]:
    """At a large batch the goal is a time, which is given as a speed-up over the peer."""
    shape, peer = outcome.shape, outcome.fastest(FA3_FP8, XQA)
    if shape not in TARGETED:
        return []
    if shape.work == "prefill":
        return [PREFILL_TARGETS[shape.head_size]]
    if peer not in outcome.best:
        return [Target(peer)]
    if shape.batch == 1:
        return [Target(peer, 1.0, 1.3)]
    theirs = outcome.time(peer)
    if shape.work == "verify":
        return [Target(peer, 1.0, round(theirs / (1.05 * outcome.time(AS_DECODE)), 2))]
    share = 0.9 if (shape.heads, shape.kv_heads, shape.head_size) == NEMOTRON_3 else 0.97
    must = 0.98 if outcome.floor / theirs > 0.95 else 1.0
    return [Target(peer, must, round(theirs / (outcome.floor / share), 2))]


def figures(outcome: Outcome[Shape]) -> Report:
    """A row also fails if our error is much larger than FlashAttention-3's."""
    theirs = [error for each, error in outcome.errors.items() if each.name == FA3_FP8]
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

    note = "The error is against float64, as a multiple of FA3 FP8's."
    return [tables.timings(rows, {"Heads": describe}, {"Rate": rate, "Error": error}, note)]


_MODELS, _TWO_MODELS = (NEMOTRON_H, NEMOTRON_3, QWEN_27B, QWEN_NEXT), (NEMOTRON_H, QWEN_27B)
_LARGE_LOADS = [(64, 4, 8192), (1, 8192, 8192), (1, 2048, 32_768)]
_SMALL_LOADS = [(1, 1, 512), (128, 1, 256), (1, 32, 1024), (1, 512, 512), (8, 1024, 1024)]
TARGETED = [
    *(Shape(64, 1, 8192, *model) for model in _MODELS),
    Shape(64, 1, 131_072, *QWEN_NEXT, mixed=True),
    *(Shape(1, 1, 32_768, *model) for model in _MODELS),
    *(Shape(*load, *model) for load in _LARGE_LOADS for model in _TWO_MODELS),
]
SUITE = Suite(
    shapes=[
        *TARGETED,
        *(Shape(*x, *model) for x in (*_SMALL_LOADS, (1, 64, 32_768)) for model in _TWO_MODELS),
        *(Shape(64, 4, 8192, *model) for model in (NEMOTRON_3, QWEN_NEXT)),
        *(Shape(*load, *GRANITE) for load in ((64, 1, 8192), (1, 8192, 8192))),
    ],
    quick_shapes=TARGETED,
    contenders=contenders,
    trial=trial,
    targets=targets,
    figures=figures,
    tables=tabulate,
    gib_needed=24,
    only_reads=True,
)
