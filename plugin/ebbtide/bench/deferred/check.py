"""Follows a few sequences in float64, and compares a contender's last layer with them."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar, Generic

import torch
from torch import Tensor

from ebbtide import fused_delta_step
from ebbtide.bench.deferred.shapes import Case
from ebbtide.bench.deferred.workload import Stack, Workload
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Arguments


class Reference(ABC, Generic[Case]):
    """The steps that lead up to step 0, so a check also leaves the logs as in steady state."""

    weights: ClassVar[tuple[str, ...]]
    per_token: ClassVar[tuple[str, ...]]

    @abstractmethod
    def draw(self, case: Case, device: str) -> Arguments:
        """A layer with a slot for each token."""

    @abstractmethod
    def step(self, a: Arguments) -> Arguments:
        """The output and both pools after one step of such a layer. Changes no argument."""

    def __init__(self, work: Workload[Case]) -> None:
        case, tokens, batch = work.shape.case(), work.shape.tokens, work.shape.batch
        picked = sorted({0, batch // 2, batch - 1})
        self.picked = torch.tensor(picked, device=work.device)
        self.batch = batch

        # By then, every log has overflowed. One more step reads what was written back.
        totals = work.counts.flip(0)[1:].cumsum(0).amin(1)
        self.steps = range(-int((totals <= case.log_capacity).sum()) - 3, 0)

        self.start = self.draw(replace(case, lengths=(tokens,) * len(picked)), work.device)
        slots, state = self.start["slots"].view(len(picked), -1), self.start["state"]
        self.pools = {name: self.start[name][slots[:, 0]] for name in ("state", "conv_state")}
        state[slots] = self.pools["state"][:, None]  # whichever column the first step reads

        generator = torch.Generator(work.device).manual_seed(1)
        exact = dict(self.start)
        self.inputs, self.outputs = [], []
        for step in self.steps:
            inputs = {
                name: exact[name].clone().normal_(generator=generator) for name in self.per_token
            }
            if (accepted := work.accepted(step - 1)) is not None:
                exact["num_accepted"] = accepted[self.picked]
            exact |= self.step(exact | inputs)
            self.inputs.append(inputs)
            self.outputs.append(exact["out"].view(len(picked), -1))

    def error_of(self, stack: Stack) -> float:
        """Runs the steps, and gives the worst relative L2 error of any one's output."""
        layer = stack.layers[-1]
        for name in self.weights:
            layer[name].copy_(self.start[name])
        slots = layer["slots"].view(self.batch, -1)[self.picked]
        for name, values in self.pools.items():
            layer[name][slots] = values[:, None]

        errors = []
        for step, inputs, exact in zip(self.steps, self.inputs, self.outputs, strict=True):
            for name, values in inputs.items():
                _by_sequence(layer[name], self.batch)[self.picked] = _by_sequence(
                    values, len(exact)
                )
            actual = stack.step(step).reshape(self.batch, -1)[self.picked]
            errors.append((actual - exact).norm() / exact.norm())
        return float(torch.stack(errors).max())


class DeltaReference(Reference[DeltaCase]):
    weights = ("conv_weight", "norm_weight", "A_log", "dt_bias")
    per_token = ("q", "k", "v", "g", "beta", "z")

    def draw(self, case: DeltaCase, device: str) -> Arguments:
        return case.step(device)

    def step(self, a: Arguments) -> Arguments:
        return oracle.expected(fused_delta_step, a)


def _by_sequence(tokens: Tensor, sequences: int) -> Tensor:
    return tokens.unflatten(0, (sequences, -1))
