"""Writes the performance page and its plot from the JSON that `ebbtide bench` prints."""

import json
import re
from collections.abc import Callable, Iterable
from itertools import filterfalse
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ebbtide.bench import suite
from ebbtide.bench.engine import tables as engine_tables
from ebbtide.bench.engine.records import CAPACITY_TOKENS, CONNECTORS, DRAFTS, PROMPTS
from ebbtide.bench.tables import Table

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs/reference"
Row = dict[str, Any]

COMMANDS = {  # by the name of the report
    "engine": "ebbtide bench engine",
    "h100_engine": "ebbtide bench engine",
    "offloading_engine": "ebbtide bench engine --scenario offloading",
    "decode_server_engine": "ebbtide bench engine --scenario decode-server",
    "deferred": "ebbtide bench deferred",
    "kda": "ebbtide bench kda",
    "kda_prefill": "ebbtide bench kda-prefill",
    "olmo": "ebbtide bench olmo",
    "bench": "ebbtide bench",
    "mamba_engine": "ebbtide bench engine --shape nemotron-3-nano-4b",
    "mamba_deferred": "ebbtide bench mamba-deferred",
    "mamba": "ebbtide bench mamba",
    "attention": "ebbtide bench attention",
    "prompt_engine": "ebbtide bench engine --scenario prompt",
    "prefill": "ebbtide bench prefill",
    "mamba_prefill": "ebbtide bench mamba-prefill --quick",
    "mamba_prefill_sm80": "ebbtide bench mamba-prefill --quick  # built for 8.0+PTX",
    "sglang_engine": "ebbtide bench engine --engine sglang",
    "sglang_mamba_engine": "ebbtide bench engine --engine sglang --shape nemotron-3-nano-4b",
    "sglang": "ebbtide bench sglang",
}
# A part of the template that the page has only if the named report exists.
OPTIONAL_PART = re.compile(r"<!-- if (\w+) -->\n(.*?)<!-- end -->\n", re.DOTALL)
RATIO = re.compile(r"(?<=\()[\d.]+x(?=\))")


def load(folder: Path = HERE / "results") -> dict[str, Row]:
    files = {name: folder / f"{name}.json" for name in COMMANDS}
    return {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}


def markdown_table(headings: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def markdown(table: Table) -> str:
    """Ratios are in bold."""
    return RATIO.sub(r"**\g<0>**", markdown_table(table.headings, (x.cells for x in table.lines)))


def is_main_step(row: Row) -> bool:
    """Whether a deferred shape is Qwen3.5-9B's decode, or its verify with three drafts."""
    return (row["value_heads"], row["state"]) == (32, "float32") and row["tokens"] in (1, 4)


def is_main_layer(row: Row) -> bool:
    """Whether a layer's target has a goal, as those of Qwen3.5's larger models do."""
    return row["target"]["goal"] is not None


def kernel_tables(name: str, rows: list[Row]) -> dict[str, Table]:
    """The template's placeholders that one suite's report fills."""
    tabulate = suite.load("step" if name == "bench" else name.removesuffix("_sm80")).tables

    def split(first: str, others: str, is_first: Callable[[Row], object]) -> dict[str, Table]:
        parts = {first: filter(is_first, rows), others: filterfalse(is_first, rows)}
        return {placeholder: tabulate(list(part))[0] for placeholder, part in parts.items()}

    match name:
        case "bench":
            recurrence = tabulate(rows)[1]
            rows = [row for row in rows if row["work"] == "layer"]
            return split("layers", "other_layers", is_main_layer) | {"recurrence": recurrence}
        case "deferred":
            return split("deferred_steps", "other_deferred_steps", is_main_step)
        case "attention":
            return split(
                "attention_prefills", "attention_steps", lambda row: row["work"] == "prefill"
            )
        case "mamba":
            return dict(zip(("mamba_updates", "mamba_algorithms"), tabulate(rows), strict=True))
        case "mamba_deferred":
            return {"mamba_steps": tabulate(rows)[0]}
    return {f"{name}_table": tabulate(rows)[0]}


def machines(reports: dict[str, Row]) -> str:
    rows = []
    for name, report in reports.items():
        command = COMMANDS[name]
        ceiling = report.get("ceiling_terabytes_per_second")
        versions = ", ".join(" ".join(item) for item in report["versions"].items() if item[1])
        rows.append([f"`{command}`", report["gpu"], f"{ceiling:.2f}" if ceiling else "", versions])
    return markdown_table(["Command", "GPU", "Ceiling, TB/s", "Versions"], rows)


def page(reports: dict[str, Row]) -> str:
    tables: dict[str, Table] = {}
    for name, report in reports.items():
        if "rows" in report:
            tables |= kernel_tables(name, report["rows"])
        else:
            # A connector's MTP baseline would repeat the main table's rows.
            runs = {x: each for x, each in report["runs"].items() if x in CONNECTORS}
            shown = report | {"runs": runs or report["runs"]}
            tables[f"{name}_table"] = engine_tables.figures(shown)
    texts = {name: markdown(table) for name, table in tables.items()}
    texts |= {file.stem: file.read_text().strip() for file in (HERE / "results").glob("*.md")}
    template = (HERE / "templates/performance.md").read_text()
    template = OPTIONAL_PART.sub(lambda part: part[2] if part[1] in reports else "", template)
    numbers = {"drafts": DRAFTS, "capacity_tokens": CAPACITY_TOKENS, "prompts": PROMPTS}
    return template.format(**reports | texts | numbers, machines=machines(reports))


def plot(reports: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for panel, tokens in zip(figure.subplots(1, 2, sharey=True), (1, 4), strict=True):
        series: dict[str, dict[int, float]] = {}
        for row in reports["deferred"]["rows"]:
            if (row["tokens"], row["value_heads"]) == (tokens, 32):
                for peer, ratio in row["speed_up"].items():
                    label = f"{row['state']} state, over {peer}"
                    series.setdefault(label, {})[row["batch"]] = ratio
        for label, points in series.items():
            style = ("C0" if label.endswith("vLLM") else "C1") + ("o-" if "32" in label else "s:")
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
    """A fixed salt and no date make the file the same at every run."""
    with matplotlib.rc_context({"svg.hashsalt": "ebbtide", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    results = load()
    (DOCS / "performance.md").write_text(page(results))
    save(plot(results), DOCS / "performance.svg")
