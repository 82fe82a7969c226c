"""Runs a model in an engine with and without ebbtide, and compares the two runs."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ebbtide.harness.child import Announce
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
from ebbtide.parity.records import STAGES_PER_RUN, Job, Run
from ebbtide.parity.text import read_text

RUNNERS = {"vllm": in_vllm, "sglang": in_sglang, "transformers": in_transformers}
# The last stage is rescoring, by the stock engine or by transformers in fp32.
STAGES = 2 * STAGES_PER_RUN + 1


@dataclass(frozen=True)
class Options:
    model: str
    text: Path | None
    engine: str
    against: str
    reference: str | None
    tokens: int
    longest_prompt: int


def compare(options: Options, engine_options: list[str], announce: Announce) -> Report:
    """Gives parity's report. `announce` is called at most `STAGES` times."""
    runner, model = RUNNERS[options.engine], options.model
    job, config = _prepare(options, engine_options, runner)
    choice = reference.choose(options.against, model, config, options.reference)
    is_stock, notes = choice.against == reference.STOCK, [choice.note] if choice.note else []
    if not weights.check(model, config) and is_stock:
        notes.append("transformers can't read this checkpoint, so its weights weren't checked.")

    def run(name: str, job: Job) -> Run:
        return runner.run(job, lambda stage: announce(f"{name}: {stage}"))

    ours = run("ebbtide", replace(job, selected=True))
    stock = run("stock", replace(job, to_rescore=ours.samples if is_stock else None))
    if is_stock:
        our_scores, stock_scores = map(torch.tensor, stock.rescored)
    else:
        announce("rescoring in fp32")
        exact = models.load(options.reference or model, torch.float32)
        our_scores, stock_scores = (models.score(exact, each.samples) for each in (ours, stock))

    quantises = any(re.fullmatch("(-q|--quantization)(=.*)?", x) for x in engine_options)
    vocabulary = models.vocabulary(config)
    baseline = verdict.Baseline(is_stock, vocabulary, quantises or models.is_quantised(config))
    figures = verdict.figures(stock, stock_scores), verdict.figures(ours, our_scores)
    report = verdict.judge(*figures, ours.expectations, baseline)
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
    """Checks the user's input, and gives the stock run's job and the model's config."""
    if engine_options and not engine_options[0].startswith("-"):
        raise CommandError(f"to name a model, write --model {engine_options[0]}")
    runner.refuse_options(engine_options)
    text = read_text(options.text)
    trusted = any(re.fullmatch("--trust.remote.code", option) for option in engine_options)
    config = models.read_config(options.model, trusted)
    if problem := runner.unusable_reason(config):
        if not in_transformers.unusable_reason(config):
            problem += "; use --engine transformers"
        raise CommandError(problem)
    ids = models.tokenise(options.model, text, options.tokens + options.longest_prompt, trusted)
    if len(ids) < options.longest_prompt:
        raise CommandError(
            f"the text has {len(ids)} tokens, and --longest-prompt is {options.longest_prompt}"
        )
    job = Job(options.model, ids, options.tokens, options.longest_prompt, engine_options, False)
    return job, config
