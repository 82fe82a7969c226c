"""`ebbtide bench kda`: the deferred KDA step beside vLLM's GLM-5.3-Flash and Kimi-K3 layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ebbtide import deferred_delta_step
from ebbtide.bench import steps, tables
from ebbtide.bench.layers import dense, state_bytes
from ebbtide.bench.peers import kda
from ebbtide.bench.suite import Call, Contender, Outcome, Suite
from ebbtide.bench.suites.deferred import GDN
from ebbtide.bench.targets import Target
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Arguments
from ebbtide.harness.reports import Report

GLM_HEADS, KIMI_HEADS, ALL_GLM_HEADS = 8, 12, 64  # The first two are for one of 8 ranks.
TOKENS = (1, 4, 8)
DECODE_TARGETS = {1: (1.0, 1.3), 128: (1.35, 1.7)}  # by batch
VERIFY_TARGETS = {1: (1.0, 1.4), 128: (1.4, 2.2)}


@dataclass(frozen=True)
class Shape:
    work = "deferred"
    tokens: int
    batch: int
    heads: int
    projects_g: bool = False  # GLM's specialised decode can't be timed without this projection.

    @property
    def case(self) -> DeltaCase:
        return DeltaCase(
            (self.tokens,) * self.batch,
            key_heads=self.heads,
            group=1,
            decay="bounded",
            gate="sigmoid",
            slot_columns=self.tokens if self.tokens > 1 else 0,
            page_padding=0,
        )

    @property
    def traffic(self) -> int:
        return state_bytes(self.case)


def with_weak_decay(a: Arguments) -> Arguments:
    """A token's log decay is about -0.1, so outputs depend on old states. The bias is fp32."""
    return a | {"A_log": (a["A_log"] + 1) / 8, "dt_bias": a["dt_bias"].float() - 5}


def with_low_rank_g(a: Arguments) -> Arguments:
    """Replaces g with the two factors whose product it is in the model."""
    g, size = a.pop("g"), a["q"].shape[-1]
    weight = g.new_empty(g[0].numel(), size)
    weight.normal_(std=size**-0.5, generator=torch.Generator(g.device).manual_seed(0))
    return with_weak_decay(a) | {"low_rank_g": dense(g[:, 0]), "g_weight": weight}


def projecting_g(op: Callable[..., Any], low_rank_g: Tensor, g_weight: Tensor, **a: Any) -> Any:
    return op(**a, g=F.linear(low_rank_g, g_weight).view_as(a["q"]))


KDA = GDN._replace(adjust=with_weak_decay)
KDA_FROM_LOW_RANK = GDN._replace(
    adjust=with_low_rank_g,
    exact_step=lambda a: projecting_g(lambda **given: GDN.exact_step(given), **a),
    per_token=("q", "k", "v", "low_rank_g", "beta", "z"),
)


def contenders(shape: Shape) -> Iterator[Contender]:
    def stock(name: str, build: Callable[[Arguments], Call], setting: str) -> Contender:
        return Contender(name, partial(steps.stock_stack, KDA, build), setting)

    op = partial(projecting_g, deferred_delta_step) if shape.projects_g else deferred_delta_step
    yield Contender(tables.OURS, partial(steps.deferred_stack, op))
    if shape.projects_g:
        yield stock("GLM", kda.glm_specialised, "specialised")
        return
    yield stock("GLM", kda.glm_triton, "Triton")
    yield stock("Kimi-K3", kda.kimi_triton, "Triton")
    if shape.tokens > 1:
        yield Contender("RecoverSSM", kda.recoverssm_stack)
    elif shape.heads == KIMI_HEADS:  # It is compiled for 12, 24, 48 and 96 heads.
        yield stock("Kimi-K3", kda.kimi_fused_decode, "fused")


def trial(shape: Shape, device: str) -> steps.Steps:
    return steps.Steps(KDA_FROM_LOW_RANK if shape.projects_g else KDA, shape.case, device)


def targets(outcome: Outcome[Shape]) -> list[Target]:
    """GLM's specialised decode is faster and keeps its steps, so those rows have no target."""
    by_batch = VERIFY_TARGETS if outcome.shape.tokens > 1 else DECODE_TARGETS
    if outcome.shape.batch not in by_batch or outcome.shape.projects_g:
        return []
    return [Target(outcome.fastest("GLM", "Kimi-K3", "RecoverSSM"), *by_batch[outcome.shape.batch])]


def describe(row: Report) -> str:
    return str(row["heads"]) + ", projecting g" * row["projects_g"]


_LOADS = list(product(TOKENS, DECODE_TARGETS))
_ON_8_RANKS = [
    *(Shape(*load, heads) for heads in (GLM_HEADS, KIMI_HEADS) for load in _LOADS),
    # GLM's specialised decode serves up to 64 tokens a step, on 4 or 8 ranks.
    *(Shape(tokens, 1, GLM_HEADS, projects_g=True) for tokens in TOKENS),
]
SUITE = Suite(
    shapes=[*_ON_8_RANKS, *(Shape(*load, ALL_GLM_HEADS) for load in _LOADS)],
    quick_shapes=_ON_8_RANKS,
    contenders=contenders,
    trial=trial,
    targets=targets,
    figures=steps.figures,
    tables=lambda rows: [tables.timings(rows, {"Heads": describe}, tables.SHARE_OF_CEILING)],
    gib_needed=48,
)
