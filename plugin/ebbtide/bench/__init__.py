"""`ebbtide bench`: our kernels beside every installed peer, in one run."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from rich.console import Group
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from ebbtide.bench import shapes, timing
from ebbtide.bench.measure import measure
from ebbtide.cli import output
from ebbtide.harness.reports import CommandError, Report, installed_version
from ebbtide.ops.library import why_no_kernels

PACKAGES = ("ebbtide", "torch", "vllm", "flashinfer-python")
GIB_NEEDED = 20
FORCED = "ebbtide "  # and an algorithm, names our op with that one

AnyShape = TypeVar("AnyShape")


def bench(quick: bool, as_json: bool) -> None:
    chosen = shapes.quick_shapes() if quick else shapes.all_shapes()
    output.run(lambda progress: time_shapes(chosen, measure, GIB_NEEDED, progress), render, as_json)


def describe(row: Report) -> str:
    if "context" in row:
        return (
            "{heads}/{kv_heads}/{head_size}, {context:,} keys".format(**row)
            + ", mixed" * row["mixed"]
        )
    if "decay" in row:
        return "{work} {key_heads}/{value_heads}, {decay} decay".format(**row)
    state = {"float32": "fp32", "bfloat16": "bf16"}[row["state"]]
    if "family" in row:
        return f"{state} state"
    if "dstate" in row:
        heads = "{heads}x{dim}x{dstate}".format(**row)
    else:
        heads = f"{shapes.KEY_HEADS}/{row['value_heads']}"
    return ", ".join(filter(None, [heads, f"{state} state", row.get("variant")]))


def algorithms_of(row: Report) -> dict[str, float]:
    """The microseconds of each algorithm that our op was made to use."""
    times = row["microseconds"].items()
    return {name.removeprefix(FORCED): time for name, time in times if name.startswith(FORCED)}


def require_gpu() -> str:
    """The name of the GPU, which our kernels have to run on."""
    if not torch.cuda.is_available():
        raise CommandError("bench needs an NVIDIA GPU, and none was found")
    if problem := why_no_kernels(torch.device("cuda")):
        raise CommandError(problem)
    return torch.cuda.get_device_name()


def time_shapes(
    chosen: Sequence[AnyShape],
    row_of: Callable[[AnyShape, float, bool], Report],
    gib_needed: int,
    progress: Progress,
    measure_ceiling: Callable[[], float] | None = None,
) -> Report:
    """`row_of` takes a shape, the bandwidth ceiling, and whether targets are held on this GPU."""
    gpu, rows = require_gpu(), []
    try:
        ceiling = (measure_ceiling or timing.bandwidth_ceiling)()
        for shape in progress.track(chosen, description="Timing"):
            rows.append(row_of(shape, ceiling, shapes.TARGET_GPU in gpu))
            print(_summary(rows[-1]), file=sys.stderr)
    except torch.OutOfMemoryError:
        raise CommandError(f"bench needs about {gib_needed} GiB of free GPU memory") from None
    return {
        "passed": all(row["passed"] for row in rows),
        "gpu": gpu,
        "versions": {name: installed_version(name) for name in PACKAGES},
        "ceiling_terabytes_per_second": round(ceiling / 1e12, 3),
        "rows": rows,
    }


def _summary(row: Report) -> str:
    """A row's figures as it ends, so that a run that is cut short leaves them."""
    times = ", ".join(f"{name} {time:.1f}" for name, time in row["microseconds"].items())
    return f"{describe(row)}, {row['tokens']} tokens, batch {row['batch']}: {times} us"


def render(report: Report) -> Group:
    title = f"{report['gpu']}, ceiling {report['ceiling_terabytes_per_second']:.2f} TB/s"
    peers = list(dict.fromkeys(name for row in report["rows"] for name in row.get("speed_up", ())))
    headings = ["work", "heads", "tokens", "batch", "µs", "of ceiling"]
    table = output.table(*headings, *(f"{peer} µs (ratio)" for peer in peers), "", title=title)
    for row in report["rows"]:
        times = row["microseconds"]
        ours = ["", ""]
        if "ebbtide" in times:
            ours = [f"{times['ebbtide']:.1f}", f"{row['share_of_ceiling']:.0%}"]
        table.add_row(
            *(row["work"], describe(row), str(row["tokens"]), str(row["batch"]), *ours),
            *peer_cells(row, peers),
            output.shown(row["status"]),
        )
    remarks = [] if peers else ["No peer could be timed, so there are no ratios."]
    return Group(table, *_algorithm_tables(report["rows"]), *remarks, *left_out(report["rows"]))


def peer_cells(row: Report, peers: Sequence[str]) -> list[str]:
    times, ratios = row["microseconds"], row.get("speed_up", {})
    return [f"{times[p]:.1f} ({ratios[p]:.2f}x)" if p in ratios else "" for p in peers]


def left_out(rows: list[Report]) -> list[str]:
    """Why each contender that wasn't timed was left out, once."""
    lines = (f"{name} left out: {why}" for row in rows for name, why in row["problems"].items())
    return list(map(escape, dict.fromkeys(lines)))


def _algorithm_tables(rows: list[Report]) -> Iterator[Table]:
    if names := list(dict.fromkeys(name for row in rows for name in algorithms_of(row))):
        table = output.table("heads", "tokens", "batch", *names, title="µs by algorithm")
        for row in rows:
            times = algorithms_of(row)
            cells = (f"{times[name]:.1f}" if name in times else "" for name in names)
            table.add_row(describe(row), str(row["tokens"]), str(row["batch"]), *cells)
        yield table
