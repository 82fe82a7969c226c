"""What a suite declares, and what the runner hands back to it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from ebbtide.bench.gpu import Gpu
from ebbtide.bench.tables import OURS, Table
from ebbtide.bench.targets import Target
from ebbtide.bench.timing import ROUNDS
from ebbtide.harness.reports import Report

Call = Callable[..., Tensor]


class Shape(Protocol):
    """A frozen dataclass, whose fields are the first keys of its row in the report."""

    @property
    def work(self) -> str: ...

    @property
    def traffic(self) -> int:
        """The bytes that one layer's call must move."""


AnyShape = TypeVar("AnyShape", bound=Shape)


class Contender(NamedTuple):
    """A library may enter with several settings, and its fastest correct one counts."""

    name: str
    build: Callable[[Any], Any]  # The trial defines what this takes and gives.
    setting: str = ""
    checked: bool = True  # False for a baseline that runs our op on part of the work.

    @property
    def label(self) -> str:
        return f"{self.name}, {self.setting}" if self.setting else self.name

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(OURS)


class Graph(NamedTuple):
    """The calls that form one contender's CUDA graph."""

    calls: Sequence[Callable[[], object]]
    layers_per_call: int = 1


class Mismatch(Exception):
    """A contender's result differs from the float64 reference."""


class Trial(Protocol):
    """One shape's data, on which contenders are checked and then timed."""

    rounds: int = ROUNDS

    def check(self, contender: Contender) -> float:
        """Gives the output's relative L2 error, or raises `Mismatch`."""

    def graph(self, contender: Contender) -> Graph: ...


class Timing(NamedTuple):
    contender: Contender
    graph: Graph
    microseconds: float  # for one layer


@dataclass(frozen=True)
class Outcome(Generic[AnyShape]):
    """What was measured on one shape."""

    shape: AnyShape
    gpu: Gpu
    floor: float  # The microseconds that the shape's traffic takes at the bandwidth ceiling.
    best: dict[str, Timing]  # by name
    errors: dict[Contender, float]
    problems: dict[str, str]  # Why a contender was left out, by its label.

    def time(self, name: str) -> float:
        return self.best[name].microseconds

    def fastest(self, *peers: str) -> str:
        """The fastest of these peers, or the first if none was timed."""
        return min((peer for peer in peers if peer in self.best), key=self.time, default=peers[0])


@dataclass(frozen=True, kw_only=True)
class Suite(Generic[AnyShape]):
    shapes: Sequence[AnyShape]
    quick_shapes: Sequence[AnyShape]
    contenders: Callable[[AnyShape], Iterable[Contender]]
    trial: Callable[[AnyShape, str], Trial]  # It takes a device.
    targets: Callable[[Outcome[AnyShape]], Iterable[Target]]
    tables: Callable[[list[Report]], list[Table]]  # It takes the report's rows.
    gib_needed: int
    figures: Callable[[Outcome[AnyShape]], Report] = lambda outcome: {}  # More keys for a row.
    only_reads: bool = False  # Whether the ceiling is that of reads alone.
    engine: str | None = None  # A package without which the suite can't run.


def load(name: str) -> Suite[Any]:
    suite: Suite[Any] = import_module(f"ebbtide.bench.suites.{name}").SUITE
    return suite
