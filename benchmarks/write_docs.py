"""Writes docs/performance.md and its plot from the JSON that the `ebbtide bench` commands print."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ebbtide.bench import algorithms_of, describe, prefill
from ebbtide.bench.attention import rate
from ebbtide.bench.attention.contenders import PEERS
from ebbtide.bench.engine.records import CAPACITY_TOKENS, DRAFTS, PROMPTS, Contender, Scenario
from ebbtide.bench.engine.records import Figure as EngineFigure
from ebbtide.bench.engine.tables import FIGURES

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
Row = dict[str, Any]

COMMANDS = {  # by the name of the report
    "engine": "ebbtide bench engine",
    "deferred": "ebbtide bench deferred",
    "bench": "ebbtide bench",
    "mamba_engine": "ebbtide bench engine --shape nemotron-3-nano-4b",
    "mamba_deferred": "ebbtide bench mamba-deferred",
    "mamba": "ebbtide bench mamba",
    "attention": "ebbtide bench attention",
    "prompt_engine": "ebbtide bench engine --scenario prompt",
    "prefill": "ebbtide bench prefill",
    "sglang": "ebbtide bench sglang",
}
# A part of the template that the page has only if the named report exists.
OPTIONAL_PART = re.compile(r"<!-- if (\w+) -->\n(.*?)<!-- end -->\n", re.DOTALL)
SCENARIOS = {Scenario.PLAIN: "Plain decode", Scenario.MTP: "MTP", Scenario.PROMPT: "Prompt"}


def load(folder: Path = HERE / "results") -> dict[str, Row]:
    files = {name: folder / f"{name}.json" for name in COMMANDS}
    return {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}


def markdown_table(headings: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def must_and_goal(targets: list[Row]) -> str:
    """Names the peers if more than one has a target."""
    return "; ".join(
        " / ".join(f"{target[name]:g}" for name in ("must", "goal") if target[name])
        + (f" ({target['peer']})" if len(targets) > 1 else "")
        + (", missed" if target["status"] == "failed" else "")
        for target in targets
    )


def timing_cells(row: Row, peers: Iterable[str]) -> list[str]:
    times, ratios = row["microseconds"], row["speed_up"]
    return [
        *(describe(row), str(row["tokens"]), str(row["batch"]), f"{times['ebbtide']:.1f}"),
        *(
            f"{times[peer]:.1f} (**{ratios[peer]:.2f}x**)" if peer in ratios else ""
            for peer in peers
        ),
    ]


def cells(row: Row, peers: list[str]) -> list[str]:
    return [
        *timing_cells(row, peers),
        f"{row['share_of_ceiling']:.0%}",
        must_and_goal(row["targets"] if "targets" in row else [row | row["target"]]),
    ]


def results_table(rows: list[Row]) -> str:
    peers = list(dict.fromkeys(peer for row in rows for peer in row["speed_up"]))
    headings = ["Heads", "Tokens", "Batch", "ebbtide", *peers, "Of ceiling", "Must / goal"]
    return markdown_table(headings, (cells(row, peers) for row in rows))


def algorithms_table(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in algorithms_of(row)))

    def line(row: Row) -> list[str]:
        times = algorithms_of(row)
        return [
            *(describe(row), str(row["tokens"]), str(row["batch"])),
            f"{row['microseconds']['ebbtide']:.1f}",
            *(f"{times[name]:.1f}" if name in times else "" for name in names),
        ]

    headings = ["Heads", "Tokens", "Batch", *(f"`{name}`" for name in ("auto", *names))]
    return markdown_table(headings, map(line, rows))


def engine_cells(report: Row, scenario: Scenario, figure: EngineFigure) -> list[str]:
    runs = report["runs"][scenario]
    rows = [r for r in report["ratios"] if (r["scenario"], r["figure"]) == (scenario, figure)]

    def count(contender: str) -> str:
        return f"{int(runs[contender][figure]):,}"

    peers = {r["peer"]: f"{count(r['peer'])} (**{r['ratio']:.2f}x**)" for r in rows if r["ratio"]}
    return [
        *(SCENARIOS[scenario], FIGURES[figure].capitalize(), count(Contender.EBBTIDE)),
        *(peers.get(peer, "") for peer in (Contender.VLLM, Contender.REPLAYSSM)),
        must_and_goal([row | row["target"] for row in rows if row["target"]]),
        repeats(runs) if figure is EngineFigure.SPEED else "",
    ]


def engine_table(report: Row) -> str:
    rows = (
        engine_cells(report, scenario, figure)
        for figure in FIGURES
        for scenario, runs in report["runs"].items()
        if figure in runs[Contender.EBBTIDE]
    )
    return markdown_table(["Scenario", "Figure", *Contender, "Must / goal", "Repeats"], rows)


def repeats(runs: Row) -> str:
    """How many a scenario has, and the most by which an engine's slowest exceeds its fastest."""
    seconds = [run["seconds"] for run in runs.values() if not run["problem"]]
    spread = max(max(each) / min(each) for each in seconds) - 1
    return f"{len(seconds[0])}, within {spread:.0%}"


def is_main(row: Row) -> bool:
    """Whether a deferred shape is Qwen3.5-9B's decode, or its verify with three drafts."""
    return (row["value_heads"], row["state"]) == (32, "float32") and row["tokens"] in (1, 4)


def sections(reports: dict[str, Row]) -> dict[str, list[Row]]:
    deferred, kernels = reports["deferred"]["rows"], reports["bench"]["rows"]
    layers = [row for row in kernels if row["work"] == "layer"]
    return {
        "deferred_steps": [row for row in deferred if is_main(row)],
        "other_deferred_steps": [row for row in deferred if not is_main(row)],
        "layers": [row for row in layers if row["target"]["goal"]],
        "other_layers": [row for row in layers if not row["target"]["goal"]],
        "recurrence": [row for row in kernels if row["work"] == "recurrence"],
    }


def mamba_tables(reports: dict[str, Row]) -> dict[str, str]:
    tables = {}
    if report := reports.get("mamba_engine"):
        tables["mamba_engine_table"] = engine_table(report)
    if report := reports.get("mamba_deferred"):
        tables["mamba_steps"] = results_table(report["rows"])
    if report := reports.get("mamba"):
        tables["mamba_updates"] = results_table(report["rows"])
        tables["mamba_algorithms"] = algorithms_table(report["rows"])
    return tables


def attention_table(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        error = f"{row['error_ratio']:.2f}" if row["error_ratio"] else ""
        return [*timing_cells(row, PEERS), rate(row), error, must_and_goal(row["targets"])]

    headings = ["Heads", "Tokens", "Batch", "ebbtide", *PEERS, "Rate", "Error", "Must / goal"]
    return markdown_table(headings, map(line, rows))


def attention_tables(reports: dict[str, Row]) -> dict[str, str]:
    tables = {}
    if report := reports.get("prompt_engine"):
        tables["prompt_engine_table"] = engine_table(report)
    if report := reports.get("attention"):
        tables["attention_targets"] = attention_table([r for r in report["rows"] if r["targets"]])
        tables["attention_others"] = attention_table(
            [r for r in report["rows"] if not r["targets"]]
        )
    return tables


def prefill_tables(reports: dict[str, Row]) -> dict[str, str]:
    if "prefill" not in reports:
        return {}
    rows = (
        [*prefill.cells(row), must_and_goal(row["targets"])] for row in reports["prefill"]["rows"]
    )
    return {"prefill_table": markdown_table([*prefill.HEADINGS, "Must / goal"], rows)}


def sglang_tables(reports: dict[str, Row]) -> dict[str, str]:
    if "sglang" not in reports:
        return {}
    headings = ["Work", "State", "Tokens", "Batch", "ebbtide", "SGLang", "Must / goal"]
    rows = (
        [row["work"], *timing_cells(row, ["SGLang"]), must_and_goal(row["targets"])]
        for row in reports["sglang"]["rows"]
    )
    return {"sglang_table": markdown_table(headings, rows)}


def machines(reports: dict[str, Row]) -> str:
    rows = []
    for name, report in reports.items():
        command = COMMANDS[name]
        ceiling = report.get("ceiling_terabytes_per_second")
        versions = ", ".join(" ".join(item) for item in report["versions"].items() if item[1])
        rows.append([f"`{command}`", report["gpu"], f"{ceiling:.2f}" if ceiling else "", versions])
    return markdown_table(["Command", "GPU", "Ceiling, TB/s", "Versions"], rows)


def page(reports: dict[str, Row]) -> str:
    tables = {name: results_table(rows) for name, rows in sections(reports).items()}
    tables |= {"engine_table": engine_table(reports["engine"]), "machines": machines(reports)}
    for optional in (mamba_tables, attention_tables, prefill_tables, sglang_tables):
        tables |= optional(reports)
    template = (HERE / "templates/performance.md").read_text()
    template = OPTIONAL_PART.sub(lambda part: part[2] if part[1] in reports else "", template)
    numbers = {"drafts": DRAFTS, "capacity_tokens": CAPACITY_TOKENS, "prompts": PROMPTS}
    return template.format(**reports | tables | numbers)


def plot(reports: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for panel, tokens in zip(figure.subplots(1, 2, sharey=True), (1, 4), strict=True):
        series: dict[str, dict[int, float]] = {}
        for row in reports["deferred"]["rows"]:
            if (row["tokens"], row["value_heads"]) == (tokens, 32):
                for peer, ratio in row["speed_up"].items():
                    series.setdefault(f"{describe(row)}, over {peer}", {})[row["batch"]] = ratio
        for label, points in series.items():
            style = ("C0" if label.endswith("vLLM") else "C1") + ("o-" if "fp32" in label else "s:")
            panel.plot(list(points), list(points.values()), style, label=label)
        batches = sorted({batch for points in series.values() for batch in points})
        panel.set_xscale("log", base=2)
        panel.set_xticks(batches, map(str, batches))
        panel.axhline(1, color="grey", linewidth=1)
        panel.set(title="Decode" if tokens == 1 else f"Verify, {tokens} tokens", xlabel="Batch")
    figure.axes[0].set(ylabel="Speed-up of the deferred step")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def save(figure: Figure, file: Path) -> None:
    """The same bytes each time."""
    with matplotlib.rc_context({"svg.hashsalt": "ebbtide", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    results = load()
    (DOCS / "performance.md").write_text(page(results))
    save(plot(results), DOCS / "performance.svg")
