"""Tables and plots the reports of integration/test_throughput.py.

python benchmarks/serving.py serving.svg serving-*.json
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from write_docs import markdown_table, save

Report = dict[str, Any]
OURS = "ebbtide"
SPEED, TAIL = "output_throughput", "p99_tpot_ms"
TIMES = ("median_ttft_ms", "median_tpot_ms", TAIL)
MOST_BEHIND = 0.01  # the goal for tokens/s; the 99th percentile's is to be no worse


def title(report: Report) -> str:
    return f"{report['shape']}, {'MTP' if report['scenario'] == 'mtp' else 'plain decode'}"


def rows(report: Report) -> Iterator[list[str]]:
    """Each point, beside the peer that serves the most tokens there."""
    peers = {name: run["loads"] for name, run in report["runs"].items()}
    for load, points in peers.pop(OURS).items():
        for n, ours in enumerate(points):
            at_this_point = [(name, loads[load][n]) for name, loads in peers.items()]
            best, theirs = max(at_this_point, key=lambda peer: peer[1][SPEED])
            ratio = ours[SPEED] / theirs[SPEED]
            yield [
                *(load, str(ours["concurrency"]), best),
                f"{ours[SPEED]:,.0f} / {theirs[SPEED]:,.0f} (**{ratio:.2f}x**)",
                *(f"{ours[name]:,.1f} / {theirs[name]:,.1f}" for name in TIMES),
                "met" if ratio >= 1 - MOST_BEHIND and ours[TAIL] <= theirs[TAIL] else "missed",
            ]


def tables(report: Report) -> str:
    speeds = ["Load", "Requests", "Peer", "Tokens/s", "First token, ms", "Token, ms", "p99", "Goal"]
    starts = (
        [name, f"{run['cache_tokens']:,}", f"{run['start_seconds']:.0f}"]
        for name, run in report["runs"].items()
    )
    return "\n\n".join(
        [
            f"### {title(report)}\n\nOn an {report['gpu']}, as ebbtide / peer.",
            markdown_table(speeds, rows(report)),
            markdown_table(["Server", "Cache, tokens", "Start, s"], starts),
        ]
    )


def plot(reports: list[Report]) -> Figure:
    loads = list(reports[0]["loads"])
    figure = Figure(figsize=(3.2 * len(reports), 2.8 * len(loads)), layout="constrained")
    panels = figure.subplots(len(loads), len(reports), squeeze=False)
    for load, row in zip(loads, panels, strict=True):
        for report, panel in zip(reports, row, strict=True):
            for name, run in report["runs"].items():
                x, y = ([p[key] for p in run["loads"][load]] for key in ("median_tpot_ms", SPEED))
                panel.plot(x, y, "o-", label=name)
            panel.set(title=f"{title(report)}\n{load}", xscale="log")
            panel.legend(frameon=False)
    figure.supxlabel("Median time per token, ms")
    figure.supylabel("Output tokens/s")
    return figure


if __name__ == "__main__":
    picture, *files = map(Path, sys.argv[1:])
    results = [json.loads(file.read_text()) for file in files]
    print(*map(tables, results), sep="\n\n")
    save(plot(results), picture)
