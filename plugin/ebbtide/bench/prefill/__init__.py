"""`ebbtide bench prefill`: `prefill_delta_rule` beside FlashInfer and FlashKDA."""

from rich.console import Group

from ebbtide.bench import describe, left_out, peer_cells, time_shapes
from ebbtide.bench.prefill import contenders, shapes
from ebbtide.bench.prefill.measure import measure as measure_shape
from ebbtide.cli import output
from ebbtide.harness.reports import Report

GIB_NEEDED = 16
HEADINGS = (
    "Prompt",
    "Tokens",
    "Batch",
    "ebbtide",
    "Peer",
    "Of ceiling",
    "Layer",
    "Host",
    "Error, %",
)


def prefill(quick: bool, as_json: bool) -> None:
    chosen = [*shapes.TARGETS, *([] if quick else shapes.REPORTED)]
    output.run(
        lambda progress: time_shapes(chosen, measure_shape, GIB_NEEDED, progress), render, as_json
    )


def cells(row: Report) -> list[str]:
    """One for each heading. The last three are ours and then the peer's."""
    shape, times = [describe(row), str(row["tokens"]), str(row["batch"])], row["microseconds"]
    if "ebbtide" not in times:
        return shape + [""] * (len(HEADINGS) - len(shape))
    peer = contenders.PEERS[row["work"]]
    names = [name for name in ("ebbtide", peer) if name in times]
    layers = row.get("layer_microseconds", {})
    return [
        *shape,
        f"{times['ebbtide']:.1f}",
        *peer_cells(row, [peer]),
        f"{row['share_of_ceiling']:.0%}",
        " / ".join(f"{layers[name]:.0f}" for name in names if name in layers),
        " / ".join(f"{row['host_microseconds'][name]:.0f}" for name in names),
        " / ".join(f"{100 * row['errors'][name]:.2f}" for name in names),
    ]


def render(report: Report) -> Group:
    title = f"{report['gpu']}, ceiling {report['ceiling_terabytes_per_second']:.2f} TB/s"
    table = output.table(*HEADINGS, "", title=title)
    for row in report["rows"]:
        table.add_row(*cells(row), output.shown(row["status"]))
    note = "Times are in µs. The peer is FlashInfer for GDN and FlashKDA for KDA."
    return Group(table, note, *left_out(report["rows"]))
