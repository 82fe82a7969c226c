"""`ebbtide parity`: does a model give the same tokens with ebbtide as without?"""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Group
from rich.markup import escape
from rich.progress import Progress

from ebbtide.cli import inputs, output
from ebbtide.cli.parity import models, verdict
from ebbtide.cli.parity.records import SHORTEST_PROMPT, STAGES, Job

DEFAULT_MODEL = "Qwen/Qwen3.5-0.8B"


class Engine(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    TRANSFORMERS = "transformers"


def parity(
    context: typer.Context,
    model: Annotated[
        str, typer.Option(help="A Hugging Face model ID or a folder.")
    ] = DEFAULT_MODEL,
    text: Annotated[
        Path | None, typer.Option(help="A text file. By default, Python's help topics.")
    ] = None,
    engine: Annotated[Engine, typer.Option(help="transformers needs no GPU.")] = Engine.VLLM,
    reference: Annotated[
        str | None, typer.Option(help="The unquantised checkpoint, if the model is quantised.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="How many tokens to sample.")] = 40_000,
    longest_prompt: Annotated[int, typer.Option(min=SHORTEST_PROMPT, help="In tokens.")] = 1200,
    as_json: output.JsonOption = False,
) -> None:
    """Compare an engine with and without ebbtide, against transformers in fp32.

    Other options go to the engine, in both runs.
    """
    job = Job(model, [], tokens, longest_prompt, context.args, selected=False)

    def compare(progress: Progress) -> output.Report:
        inputs.refuse_misspelt_options(context)
        return _compare(job, text, engine, reference or model, progress)

    output.run(compare, _render, as_json)


def _compare(
    job: Job, text: Path | None, engine: Engine, reference: str, progress: Progress
) -> output.Report:
    from ebbtide.cli.parity import in_sglang, in_transformers, in_vllm

    runner = {Engine.VLLM: in_vllm, Engine.SGLANG: in_sglang}.get(engine, in_transformers)
    if job.engine_options and not job.engine_options[0].startswith("-"):
        raise output.CommandError(f"to name a model, write --model {job.engine_options[0]}")
    runner.require_usable(job.engine_options)
    job = replace(job, text=models.tokenise(job.model, inputs.read_text(text)))
    if len(job.text) < job.longest_prompt:
        raise output.CommandError(
            f"the text has {len(job.text)} tokens, and --longest-prompt is {job.longest_prompt}"
        )
    if models.is_quantised(reference):
        raise output.CommandError(f"{reference} is quantised; give its original as --reference")

    task = progress.add_task("loading the reference", total=2 * STAGES + 2)
    exact = models.load(reference, torch.float32)
    runs = []
    for name, selected in (("ebbtide", True), ("stock", False)):

        def announce(stage: str, name: str = name) -> None:
            progress.update(task, description=f"{name}: {stage}", advance=1)
            if progress.disable:
                print(f"{name}: {stage}", file=sys.stderr)

        runs.append(runner.run(replace(job, selected=selected), announce))
    progress.update(task, description="rescoring in fp32", completed=2 * STAGES + 1)
    ours, stock = (verdict.figures(run, models.score(exact, run.samples)) for run in runs)
    return verdict.judge(stock, ours) | {
        "model": job.model,
        "engine": engine.value,
        "engine_options": job.engine_options,
        "notes": runs[0].notes,
    }


def _render(report: output.Report) -> Group:
    stock, ours = report["stock"], report["ebbtide"]
    table = output.table("", "stock", "ebbtide", "ratio", "limit", "")
    for name, check in report["checks"].items():
        values = stock[name], ours[name], check.get("ratio"), check.get("limit")
        cells = ("-" if value is None else f"{value:.5g}" for value in values)
        table.add_row(name.replace("_", " "), *cells, output.verdict(check["passed"]))
    lines = [
        f"Errors are in the log-probabilities of {ours['sampled_tokens']:,} sampled tokens, and "
        f"perplexity is over {ours['scored_tokens']:,} tokens of text."
    ]
    if not ours["ebbtide_launches"]:
        lines += ["ebbtide's kernels never ran, so nothing was compared.", *report["notes"]]
    return Group(escape(f"{report['model']} in {report['engine']}"), table, *map(escape, lines))
