"""Tables and plots the reports of integration/test_throughput.py.

python benchmarks/serving.py serving.svg serving-*.json   # prints the tables, with missed goals
python benchmarks/serving.py                              # writes the page in docs/reference
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter
from write_docs import DOCS, HERE, markdown_table, save

Report = dict[str, Any]
OURS = "ebbtide"
SPEED, TAIL = "output_throughput", "p99_tpot_ms"
TIMES = {"median_ttft_ms": ",.0f", "median_tpot_ms": ".1f", TAIL: ".2f"}
# The goals are tokens/s at most this far behind each peer's, and a 99th percentile no worse.
MOST_BEHIND = 0.01
PUBLISHED = [
    HERE / f"results/serving-{shape}-{scenario}.json"
    for shape in ("qwen3.5-9b", "nemotron-3-nano-4b")
    for scenario in ("plain", "mtp")
]


def read(files: list[Path]) -> list[Report]:
    return [json.loads(file.read_text()) for file in files]


def title(report: Report) -> str:
    return f"{report['shape']}, {'MTP' if report['scenario'] == 'mtp' else 'plain decode'}"


def beside(ours: float, theirs: float) -> str:
    return f"{theirs:,.0f} (**{ours / theirs:.2f}x**)"


def goals_missed(ours: Report, peers: dict[str, Report]) -> Iterator[str]:
    for name, theirs in peers.items():
        if ours[SPEED] < (1 - MOST_BEHIND) * theirs[SPEED]:
            yield f"tokens/s, to {name}"
        if ours[TAIL] > theirs[TAIL]:
            yield f"p99, to {name}"


def rows(report: Report, with_goals: bool) -> Iterator[list[str]]:
    others = {name: run["loads"] for name, run in report["runs"].items()}
    for load, points in others.pop(OURS).items():
        for n, ours in enumerate(points):
            peers = {name: loads[load][n] for name, loads in others.items()}
            everyone = ours, *peers.values()
            yield [
                *(load, str(ours["concurrency"]), f"{ours[SPEED]:,.0f}"),
                *(beside(ours[SPEED], theirs[SPEED]) for theirs in peers.values()),
                *(" / ".join(format(x[name], TIMES[name]) for x in everyone) for name in TIMES),
                *(["; ".join(goals_missed(ours, peers))] if with_goals else []),
            ]


def tables(report: Report, with_goals: bool = False) -> str:
    runs = {OURS: report["runs"][OURS]} | report["runs"]
    speeds = ["Load", "Requests", *runs, "First token, ms", "Token, ms", "p99, ms"]
    speeds += ["Goal missed"] if with_goals else []
    cache = runs[OURS]["cache_tokens"]
    starts = (
        [
            name,
            f"{cache:,}" if name == OURS else beside(cache, run["cache_tokens"]),
            f"{run['start_seconds']:.0f}",
        ]
        for name, run in runs.items()
    )
    return "\n\n".join(
        [
            f"### {title(report)}",
            markdown_table(speeds, rows(report, with_goals)),
            markdown_table(["Server", "Cache, tokens", "Start, s"], starts),
        ]
    )


def page(reports: list[Report]) -> str:
    machines = dict.fromkeys(
        f"{report['gpu']}, with {', '.join(map(' '.join, report['versions'].items()))}"
        for report in reports
    )
    template = (HERE / "templates/serving.md").read_text()
    return template.format(machine="; ".join(machines), tables="\n\n".join(map(tables, reports)))


def plot(reports: list[Report]) -> Figure:
    loads = list(reports[0]["loads"])
    figure = Figure(figsize=(3.2 * len(reports), 2.8 * len(loads)), layout="constrained")
    panels = figure.subplots(len(loads), len(reports), squeeze=False)
    lines = {}
    for load, row in zip(loads, panels, strict=True):
        for report, panel in zip(reports, row, strict=True):
            for name, run in report["runs"].items():
                x, y = ([p[key] for p in run["loads"][load]] for key in ("median_tpot_ms", SPEED))
                (lines[name],) = panel.plot(x, y, "o-", zorder=3 if name == OURS else 2)
            panel.set(title=f"{title(report)}\n{load}", xscale="log")
            panel.title.set_fontsize(10)
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.xaxis.set_major_formatter(ScalarFormatter())
            panel.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("Median time per token, ms")
    figure.supylabel("Output tokens/s")
    return figure


if __name__ == "__main__":
    if sys.argv[1:]:
        picture, *files = map(Path, sys.argv[1:])
        results = read(files)
        print(*(tables(report, with_goals=True) for report in results), sep="\n\n")
    else:
        picture, results = DOCS / "serving.svg", read(PUBLISHED)
        (DOCS / "serving.md").write_text(page(results))
    save(plot(results), picture)
