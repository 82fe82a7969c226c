"""`ebbtide bench attention`: `paged_attention` beside FlashAttention-3 and XQA."""

from rich.console import Group
from rich.markup import escape
from rich.progress import Progress

from ebbtide.cli import output
from ebbtide.cli.bench import MustsOption, describe, time_shapes, timing
from ebbtide.cli.bench.attention import measure, shapes
from ebbtide.cli.bench.attention.contenders import PEERS

GIB_NEEDED = 24


def attention(quick: MustsOption = False, as_json: output.JsonOption = False) -> None:
    """Time FP8 paged attention beside vLLM's FlashAttention-3 and FlashInfer's XQA."""
    chosen = shapes.TARGETED if quick else shapes.TARGETED + shapes.REPORTED

    def work(progress: Progress) -> output.Report:
        return time_shapes(chosen, measure.measure, GIB_NEEDED, progress, timing.read_ceiling)

    output.run(work, render, as_json)


def rate(row: output.Report) -> str:
    if row["work"] == "prefill":
        return f"{row['teraflops']:,.0f} TFLOP/s"
    return f"{row['share_of_ceiling']:.0%} of ceiling"


def render(report: output.Report) -> Group:
    title = f"{report['gpu']}, read ceiling {report['ceiling_terabytes_per_second']:.2f} TB/s"
    peers = (f"{peer} µs (ratio)" for peer in PEERS)
    table = output.table("shape", "tokens", "batch", "µs", "rate", *peers, "error", "", title=title)
    problems: dict[str, None] = {}
    for row in report["rows"]:
        times, ratios = row["microseconds"], row.get("speed_up", {})
        ours = [f"{times['ebbtide']:.1f}", rate(row)] if "ebbtide" in times else ["", ""]
        table.add_row(
            *(describe(row), str(row["tokens"]), str(row["batch"]), *ours),
            *(f"{times[p]:.1f} ({ratios[p]:.2f}x)" if p in ratios else "" for p in PEERS),
            f"{row['error_ratio']:.2f}x" if row.get("error_ratio") else "",
            output.shown(row["status"]),
        )
        problems |= dict.fromkeys(
            f"{name} left out: {why}" for name, why in row["problems"].items()
        )
    note = "The error is against float64, as a multiple of FA3 FP8's."
    return Group(table, note, *map(escape, problems))
