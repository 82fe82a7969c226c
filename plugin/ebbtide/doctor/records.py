"""What passes between `ebbtide doctor --model` and its child process."""

from collections import Counter
from typing import NamedTuple

from ebbtide.doctor.cards import Card, Code
from ebbtide.engines.common.table import Part


class Job(NamedTuple):
    model: str
    options: list[str]
    card: Card
    code: Code
    engine: str = "vllm"  # the name of its package


class StageTable(NamedTuple):
    layers: Counter[Part]
    text: str  # as the worker logs it


class Outcome(NamedTuple):
    version: str
    tables: list[StageTable]  # one for each pipeline stage
    required: tuple[str, ...]
    options_select_us: bool
    needs_self_check: bool
