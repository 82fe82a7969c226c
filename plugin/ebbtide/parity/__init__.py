"""`ebbtide parity`: does a model give the same tokens with ebbtide as without?"""

import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import typer
from rich.console import Group
from rich.markup import escape
from rich.progress import Progress

from ebbtide.cli import inputs, output
from ebbtide.harness.reports import CommandError, Report
from ebbtide.parity import (
    in_sglang,
    in_transformers,
    in_vllm,
    models,
    reference,
    verdict,
    weights,
)
from ebbtide.parity.records import STAGES, Job, Run

RUNNERS = {"vllm": in_vllm, "sglang": in_sglang, "transformers": in_transformers}


@dataclass(frozen=True)
class Options:
    model: str
    text: Path | None
    engine: str
    against: str
    reference: str | None
    tokens: int
    longest_prompt: int


def parity(context: typer.Context, options: Options, as_json: bool) -> None:
    def compare(progress: Progress) -> Report:
        inputs.refuse_misspelt_options(context)
        return _compare(options, context.args, progress)

    output.run(compare, _render, as_json)


def _compare(options: Options, engine_options: list[str], progress: Progress) -> Report:
    task = progress.add_task("reading the checkpoint", total=2 * STAGES + 2)
    runner, model = RUNNERS[options.engine], options.model
    job, config = _prepare(options, engine_options, runner)
    choice = reference.choose(options.against, model, config, options.reference)
    is_stock, notes = choice.against == reference.STOCK, [choice.note] if choice.note else []
    if not weights.check(model, config) and is_stock:
        notes.append("transformers can't read this checkpoint, so its weights weren't checked.")

    def run(name: str, job: Job) -> Run:
        def announce(stage: str) -> None:
            progress.update(task, description=f"{name}: {stage}", advance=1)
            if progress.disable:
                print(f"{name}: {stage}", file=sys.stderr)

        return runner.run(job, announce)

    ours = run("ebbtide", replace(job, selected=True))
    stock = run("stock", replace(job, to_rescore=ours.samples if is_stock else None))
    if is_stock:
        our_scores, stock_scores = map(torch.tensor, stock.rescored)
    else:
        progress.update(task, description="rescoring in fp32", completed=2 * STAGES + 1)
        exact = models.load(options.reference or model, torch.float32)
        our_scores, stock_scores = (models.score(exact, each.samples) for each in (ours, stock))

    quantises = any(re.fullmatch("(-q|--quantization)(=.*)?", x) for x in engine_options)
    vocabulary = models.vocabulary(config)
    standard = verdict.Standard(is_stock, vocabulary, quantises or models.is_quantised(config))
    figures = verdict.figures(stock, stock_scores), verdict.figures(ours, our_scores)
    report = verdict.judge(*figures, ours.promises, standard)
    if report["passed"] and verdict.is_chance(report["stock"]["perplexity"], vocabulary):
        notes.append("The checkpoint loaded in full, but predicts this text no better than chance.")
    return report | {
        "model": model,
        "engine": options.engine,
        "engine_options": engine_options,
        "against": choice.against,
        "reference": None if is_stock else options.reference or model,
        "notes": notes + ours.notes,
    }


def _prepare(options: Options, engine_options: list[str], runner: ModuleType) -> tuple[Job, Any]:
    """The stock run's job and the model's config, unless the input can't be used."""
    if engine_options and not engine_options[0].startswith("-"):
        raise CommandError(f"to name a model, write --model {engine_options[0]}")
    runner.refuse_options(engine_options)
    text = inputs.read_text(options.text)
    trusted = any(re.fullmatch("--trust.remote.code", option) for option in engine_options)
    config = models.read_config(options.model, trusted)
    if problem := runner.why_unusable(config):
        can_fall_back = not in_transformers.why_unusable(config)
        raise CommandError(problem + "; use --engine transformers" * can_fall_back)
    ids = models.tokenise(options.model, text, options.tokens + options.longest_prompt, trusted)
    if len(ids) < options.longest_prompt:
        raise CommandError(
            f"the text has {len(ids)} tokens, and --longest-prompt is {options.longest_prompt}"
        )
    job = Job(options.model, ids, options.tokens, options.longest_prompt, engine_options, False)
    return job, config


def _render(report: Report) -> Group:
    stock, ours, checks = report["stock"], report["ebbtide"], report["checks"]
    table = output.table("", "stock", "ebbtide", "ratio", "limit", "")
    for name, check in checks.items():
        values = stock.get(name), ours.get(name), check.get("ratio"), check.get("limit")
        cells = ("" if value is None else f"{value:.5g}" for value in values)
        if name != "better_than_chance" or report["against"] == reference.STOCK:
            table.add_row(name.replace("_", " "), *cells, output.verdict(check["passed"]))
    parts = output.table("part", "", "in the profile")
    for name, part in report["parts"].items():
        parts.add_row(name, output.shown(part["status"]), escape(part["detail"]))
    lines = [
        f"Errors are in the log-probabilities of {ours['sampled_tokens']:,} sampled tokens, and "
        f"perplexity is over {ours['scored_tokens']:,} tokens of text.",
        *report["notes"],
        *(check["cause"] for check in checks.values() if check.get("cause")),
    ]
    against = f"{report['reference']} in fp32" if report["reference"] else "stock's prefill"
    title = f"{report['model']} in {report['engine']}, against {against}"
    return Group(escape(title), table, *[parts] * bool(report["parts"]), *map(escape, lines))
