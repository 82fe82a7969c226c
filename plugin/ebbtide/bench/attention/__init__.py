"""`ebbtide bench attention`: `paged_attention` beside FlashAttention-3 and XQA."""

from rich.console import Group
from rich.progress import Progress

from ebbtide.bench import describe, left_out, peer_cells, time_shapes, timing
from ebbtide.bench.attention import measure, shapes
from ebbtide.bench.attention.contenders import PEERS
from ebbtide.cli import output
from ebbtide.harness.reports import Report

GIB_NEEDED = 24


def attention(quick: bool, as_json: bool) -> None:
    chosen = shapes.TARGETED if quick else shapes.TARGETED + shapes.REPORTED

    def work(progress: Progress) -> Report:
        return time_shapes(chosen, measure.measure, GIB_NEEDED, progress, timing.read_ceiling)

    output.run(work, render, as_json)


def rate(row: Report) -> str:
    if row["work"] == "prefill":
        return f"{row['teraflops']:,.0f} TFLOP/s"
    return f"{row['share_of_ceiling']:.0%} of ceiling"


def render(report: Report) -> Group:
    title = f"{report['gpu']}, read ceiling {report['ceiling_terabytes_per_second']:.2f} TB/s"
    peers = (f"{peer} µs (ratio)" for peer in PEERS)
    table = output.table("shape", "tokens", "batch", "µs", "rate", *peers, "error", "", title=title)
    for row in report["rows"]:
        times = row["microseconds"]
        ours = [f"{times['ebbtide']:.1f}", rate(row)] if "ebbtide" in times else ["", ""]
        table.add_row(
            *(describe(row), str(row["tokens"]), str(row["batch"]), *ours),
            *peer_cells(row, PEERS),
            f"{row['error_ratio']:.2f}x" if row.get("error_ratio") else "",
            output.shown(row["status"]),
        )
    note = "The error is against float64, as a multiple of FA3 FP8's."
    return Group(table, note, *left_out(report["rows"]))
