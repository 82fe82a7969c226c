"""Tables as plain text, which both the terminal and the generated pages show."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ebbtide.harness.reports import Report, Status

OURS = "ebbtide"
STATE_NAMES = {"float32": "fp32 state", "bfloat16": "bf16 state"}
Cell = Callable[[Report], str]  # It takes one of a report's rows.
Columns = Mapping[str, Cell]  # by heading


class Line(NamedTuple):
    """Only the terminal shows the targets and the status."""

    cells: list[str]
    targets: Sequence[Report] = ()
    status: Status | None = None


class Table(NamedTuple):
    headings: list[str]
    lines: list[Line]
    note: str = ""  # What a reader of the terminal needs, where a page has its own prose.


def timings(rows: list[Report], shape: Columns, figures: Columns, note: str = "") -> Table:
    """A line for each row: its shape, our time, each peer's time and ratio, and more figures."""
    peers = dict.fromkeys(peer for row in rows for peer in row.get("speed_up", ()))
    shape = {**shape, "Tokens": "{0[tokens]}".format, "Batch": "{0[batch]}".format}
    figures = {**{name: partial(time_cell, name) for name in (OURS, *peers)}, **figures}
    lines = []
    for row in rows:
        cells = [cell(row) for cell in shape.values()]
        cells += [cell(row) if "speed_up" in row else "" for cell in figures.values()]
        lines.append(Line(cells, row.get("targets", ()), row["status"]))
    return Table([*shape, *figures], lines, note)


def time_cell(name: str, row: Report) -> str:
    if name not in row["microseconds"]:
        return ""
    return with_ratio(f"{row['microseconds'][name]:.1f}", row["speed_up"].get(name))


def with_ratio(figure: str, ratio: float | None) -> str:
    return figure if ratio is None else f"{figure} ({ratio:.2f}x)"


SHARE_OF_CEILING: Columns = {"Of ceiling": "{0[share_of_ceiling]:.0%}".format}
