"""The trial of a deferred op: a graph of consecutive steps, with their commits and write-backs.

A contender's builder takes a `Workload`, and gives a `Stack` of its own layers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebbtide import commit_log
from ebbtide.bench.layers import PEER_ERROR, sharing, state_bytes
from ebbtide.bench.suite import Call, Contender, Graph, Mismatch, Outcome, Trial
from ebbtide.checks.draw import Arguments, Case
from ebbtide.engines.common.rules import SPLIT_HEAD_SIZE
from ebbtide.harness.reports import Report
from ebbtide.ops.library import has_warpgroup_mma

STEPS = 64
ACCEPTED_SHARE = 0.7
GROUP_LAYERS, MODEL_LAYERS = 8, 24  # Qwen3.5-9B's, in each of vLLM's cache groups and in all.
BYTES_PER_STEP = 128 << 20  # Reading this much state between visits evicts a layer from L2.
ROUTING = ("slots", "cu_seqlens", "log_rows", "arrivals")
OUR_ERROR = torch.finfo(torch.bfloat16).eps  # The output is bf16, and the state may be.
# vLLM's stock layer does the same work at every step, and keeps a state for each token.
STOCK_STEPS, STOCK_POOL_BYTES = 4, 16 << 30

Draw = Callable[[Any, str], Arguments]  # It takes a case and a device.


class Family(NamedTuple):
    """What the check needs to know of a kind of layer."""

    draw: Draw  # It gives a layer with a slot for each token.
    exact_step: Callable[[Arguments], Arguments]  # It gives the output and both pools in float64.
    weights: tuple[str, ...]
    per_token: tuple[str, ...]
    adjust: Callable[[Arguments], Arguments] = dict  # It gives any drawn layer a model's settings.


class Stack(NamedTuple):
    layers: list[Arguments]
    calls: Sequence[Call]  # A layer's call takes the previous step's `num_accepted`.
    commit: Callable[..., object] | None = None  # It takes this step's `num_accepted`.
    timed_steps: int = STEPS


class Workload:
    """A cycle of steps, so that a graph can be replayed: step -1 is the last, and precedes 0."""

    def __init__(
        self, case: Any, device: str, adjust: Callable[[Arguments], Arguments] = dict
    ) -> None:
        self.case, self.device, self.adjust = case, device, adjust
        self.last_weights: Arguments = {}  # The last layer has these, before a peer repacks them.
        self.tokens, self.batch = case.lengths[0], len(case.lengths)
        self.counts = accepted_counts(self.tokens, self.batch)
        # Triton compiles again for a pointer of another alignment, so these aren't views.
        self._on_device = [row.to(device, copy=True) for row in self.counts]
        # The layers are whole cache groups, and at a small batch no fewer than a model has.
        groups = math.ceil(BYTES_PER_STEP / state_bytes(case) / GROUP_LAYERS)
        self.layer_count = max(groups * GROUP_LAYERS, MODEL_LAYERS if self.batch <= 16 else 0)

    def accepted(self, step: int) -> Tensor | None:
        return self._on_device[step] if self.tokens > 1 else None

    def draw(self, draw: Draw, count: int = 0, page_padding: int = 0) -> list[Arguments]:
        """Separate layers, which share their routing as in an engine."""
        seeds = range(count or self.layer_count)
        cases = (replace(self.case, seed=seed, page_padding=page_padding) for seed in seeds)
        layers = [self.adjust(draw(case, self.device)) for case in cases]
        for name, weight in self.last_weights.items():
            layers[-1][name].copy_(weight)
        return sharing(layers, ROUTING)

    def step(self, stack: Stack, index: int) -> Tensor:
        """Takes a step in every layer, and gives the last one's output."""
        outputs = [call(num_accepted=self.accepted(index - 1)) for call in stack.calls]
        if stack.commit:
            stack.commit(num_accepted=self.accepted(index))
        return outputs[-1]


class Steps(Trial):
    """Follows three sequences in float64 through the steps that lead up to step 0.

    So a stack that has been checked is also in its steady state, and is timed as it is.
    """

    rounds = 3  # A replay is already the mean of hundreds of launches.

    def __init__(self, family: Family, case: Any, device: str) -> None:
        torch.cuda.empty_cache()  # The last shape's blocks would fragment this one's pools.
        self.family, self.work = family, (work := Workload(case, device, family.adjust))
        self.stacks: dict[Contender, Stack] = {}
        picked = sorted({0, work.batch // 2, work.batch - 1})
        self.picked = torch.tensor(picked, device=device)

        followed = replace(case, lengths=(work.tokens,) * len(picked))
        self.start = family.adjust(family.draw(followed, device))
        work.last_weights = {name: self.start[name] for name in family.weights}
        # The first step may read any of a sequence's slots, and start at any column of its history.
        self.start["conv_state"][:] = self.start["conv_state"][..., :1].clone()
        slots = self.start["slots"].view(len(picked), -1)
        self.pools = {name: self.start[name][slots[:, 0]] for name in ("state", "conv_state")}
        self.start["state"][slots] = self.pools["state"][:, None]

        # The run lasts until every log has overflowed, and a step has read what was written back.
        totals = work.counts.flip(0)[1:].cumsum(0).amin(1)
        generator, exact = torch.Generator(device).manual_seed(1), dict(self.start)
        self.steps: list[tuple[int, Arguments, Tensor]] = []  # index, inputs and output
        for index in range(-int((totals <= case.log_capacity).sum()) - 3, 0):
            inputs = {x: exact[x].clone().normal_(generator=generator) for x in family.per_token}
            if (accepted := work.accepted(index - 1)) is not None:
                exact["num_accepted"] = accepted[self.picked]
            exact |= family.exact_step(exact | inputs)
            self.steps.append((index, inputs, exact["out"].view(len(picked), -1)))

    def check(self, contender: Contender) -> float:
        """Gives the worst error that the last layer's output has at any step."""
        stack, batch = contender.build(self.work), self.work.batch
        layer = stack.layers[-1]
        for name, values in self.pools.items():
            layer[name][layer["slots"].view(batch, -1)[self.picked]] = values[:, None]

        errors = []
        for index, inputs, exact in self.steps:
            for name, x in inputs.items():
                layer[name].unflatten(0, (batch, -1))[self.picked] = x.unflatten(
                    0, (len(exact), -1)
                )
            actual = self.work.step(stack, index).reshape(batch, -1)[self.picked]
            errors.append((actual - exact).norm() / exact.norm())
        error = float(torch.stack(errors).max())
        if not error <= (OUR_ERROR if contender.is_ours else PEER_ERROR):
            raise Mismatch(f"its output differs from the float64 reference by {error:.1%}")
        self.stacks[contender] = stack
        return error

    def graph(self, contender: Contender) -> Graph:
        stack = self.stacks[contender]
        calls = [partial(self.work.step, stack, index) for index in range(stack.timed_steps)]
        return Graph(calls, len(stack.layers))


def accepted_counts(tokens: int, batch: int) -> Tensor:
    """`[steps, batch]`. A fixed number of drafts is accepted, so the mean holds at batch 1 too."""
    order = torch.randperm(STEPS * batch * (tokens - 1), generator=torch.Generator().manual_seed(0))
    kept = order < round(STEPS * batch * (ACCEPTED_SHARE * tokens - 1))
    return 1 + kept.view(STEPS, batch, tokens - 1).sum(2, dtype=torch.int32)


def is_split(case: Case, device: torch.device) -> bool:
    """Whether an engine would split these states by default."""
    _, value_dim, key_dim = case.state_shape
    fits = case.state_dtype == torch.float32 and value_dim <= key_dim == SPLIT_HEAD_SIZE
    return fits and device.type == "cuda" and has_warpgroup_mma(device.index)


def deferred_stack(op: Call, work: Workload) -> Stack:
    """Our op in every layer, with one log for all of them."""
    layers = work.draw(type(work.case).deferred)
    case = replace(work.case, split=is_split(work.case, layers[0]["state"].device))
    log = case.empty_log(len(layers[0]["log"].cursors), work.device, len(layers))
    layers = [a | {"log": log, "layer": index} for index, a in enumerate(layers)]
    commit = partial(commit_log, log, log_rows=layers[0]["log_rows"])
    return Stack(layers, [partial(op, **a) for a in layers], commit)


def stock_stack(family: Family, build: Callable[[Arguments], Call], work: Workload) -> Stack:
    """Layers that write the state after every token, as vLLM's do by default."""
    count = min(work.layer_count, STOCK_POOL_BYTES // (state_bytes(work.case) * work.tokens))
    layers = work.draw(family.draw, count)
    return Stack(layers, list(map(build, layers)), timed_steps=STOCK_STEPS)


def with_one_slot(case: Any, device: str) -> Arguments:
    """A layer with one slot for each sequence, as in our deferred step, but without a log."""
    ours = ("log", "log_rows", "arrivals", "num_accepted")
    return {name: value for name, value in case.deferred(device).items() if name not in ours}


def figures(outcome: Outcome[Any]) -> Report:
    counts = accepted_counts(outcome.shape.tokens, outcome.shape.batch)
    return {
        "mean_accepted": round(float(counts.float().mean()), 3),
        "layers": {name: each.graph.layers_per_call for name, each in outcome.best.items()},
        "steps": {name: len(each.graph.calls) for name, each in outcome.best.items()},
    }
