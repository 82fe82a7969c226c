"""Writes docs/performance.md and its plot from bench.json, the output of `ebbtide bench --json`."""

import json
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ebbtide.cli.bench import describe

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
Row = dict[str, Any]


def markdown_table(headings: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def cells(row: Row, peers: list[str]) -> list[str]:
    times, ratios, target = row["microseconds"], row["speed_up"], row["target"]
    return [
        *(describe(row), str(row["tokens"]), str(row["batch"]), f"{times['ebbtide']:.1f}"),
        *(
            f"{times[peer]:.1f} (**{ratios[peer]:.2f}x**)" if peer in ratios else ""
            for peer in peers
        ),
        f"{row['share_of_ceiling']:.0%}",
        " / ".join(f"{target[name]:g}" for name in ("must", "goal") if target[name]),
    ]


def results_table(rows: list[Row]) -> str:
    peers = list(dict.fromkeys(peer for row in rows for peer in row["speed_up"]))
    headings = ["Heads", "Tokens", "Batch", "ebbtide", *peers, "Of ceiling", "Must / goal"]
    return markdown_table(headings, (cells(row, peers) for row in rows))


def sections(report: Row) -> dict[str, list[Row]]:
    layers = [row for row in report["rows"] if row["work"] == "layer"]
    return {
        "layers": [row for row in layers if row["target"]["goal"]],
        "other_layers": [row for row in layers if not row["target"]["goal"]],
        "recurrence": [row for row in report["rows"] if row["work"] == "recurrence"],
    }


def page(report: Row) -> str:
    tables = {name: results_table(rows) for name, rows in sections(report).items()}
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    template = (HERE / "performance.template.md").read_text()
    return template.format(**report | tables | {"versions": versions})


def plot(report: Row) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    rows = sorted(sections(report)["layers"], key=lambda row: row["tokens"])
    by_tokens = groupby(rows, lambda row: row["tokens"])
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (tokens, panel_rows) in zip(panels, by_tokens, strict=True):
        for label, series in groupby(panel_rows, describe):
            points = {str(row["batch"]): row["speed_up"]["vLLM"] for row in series}
            panel.plot(list(points), list(points.values()), "o-", label=label)
        panel.axhline(1, color="grey", linewidth=1)
        panel.set(title="Decode" if tokens == 1 else f"Verify, {tokens} tokens", xlabel="Batch")
    panels[0].set(ylabel="Speed-up over vLLM")
    panels[1].legend(frameon=False)
    return figure


if __name__ == "__main__":
    results = json.loads((HERE / "bench.json").read_text())
    (DOCS / "performance.md").write_text(page(results))
    with matplotlib.rc_context({"svg.hashsalt": "ebbtide", "svg.fonttype": "none"}):
        plot(results).savefig(DOCS / "performance.svg", metadata={"Date": None})
