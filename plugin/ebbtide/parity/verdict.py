"""Measures each run's errors, and passes or fails ebbtide's against parity's limits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ebbtide.harness import expectations
from ebbtide.harness.probe import our_launches
from ebbtide.harness.reports import Report
from ebbtide.parity.records import Run

# Each limit bounds a figure of ebbtide's run, as a multiple of the same figure of stock's.
LIMITS = {"mean_error": 1.15, "p99.9_error": 1.5, "max_error": 4.0, "perplexity": 1.001}
# Stock's decode shares some rounding with its prefill, so as a reference that prefill favours it.
LIMITS_AGAINST_STOCK = LIMITS | {"mean_error": 2.0, "p99.9_error": 2.5}
# Stock's error against its own prefill can be zero, which would fail any other kernel. So it counts
# as at least these, which are the errors of an accurate bf16 model against fp32.
NOISE_FLOOR = {"mean_error": 0.005, "p99.9_error": 0.025, "max_error": 0.05}
# Mean errors beyond these aren't rounding, whatever stock's are.
MAX_MEAN_ERROR, MAX_QUANTISED_MEAN_ERROR = 0.2, 0.5
CHANCE = 0.5  # A perplexity of this share of the vocabulary's size is no better than guessing.


class Baseline(NamedTuple):
    """What the errors were measured against."""

    is_stock: bool  # the stock engine's prefill, or else transformers in fp32
    vocabulary: int
    is_quantised: bool = False  # whether the engine runs quantised weights


def figures(run: Run, reference_logprobs: Tensor) -> Report:
    """One run's part of the report. A figure that isn't finite is None, since JSON has no NaN."""
    reported = torch.tensor([logprob for sample in run.samples for logprob in sample.logprobs])
    errors = (reported.double() - reference_logprobs).abs()
    measured = {
        "mean_error": errors.mean(),
        "p99.9_error": errors.quantile(0.999),
        "max_error": errors.max(),
        "perplexity": torch.tensor(run.text_logprobs).double().mean().neg().exp(),
    }
    return {name: _finite(float(value)) for name, value in measured.items()} | {
        "worst_token": _locate(run, int(errors.argmax())),
        "sampled_tokens": len(errors),
        "scored_tokens": len(run.text_logprobs),
        "cached_prompt_tokens": run.cached_tokens,
        "ebbtide_launches": our_launches(run.kernels),
        "kernels": run.kernels,
    }


def judge(
    stock: Report, ours: Report, expected: list[expectations.Expectation], baseline: Baseline
) -> Report:
    checks = {}
    for name, limit in (LIMITS_AGAINST_STOCK if baseline.is_stock else LIMITS).items():
        noise, known = stock[name], None not in (stock[name], ours[name])
        if known and baseline.is_stock:
            noise = max(noise, NOISE_FLOOR.get(name, 0))
        checks[name] = {
            "ratio": ours[name] / noise if known and noise else None,
            "limit": limit,
            "passed": known and ours[name] <= limit * noise,
        }
    parts = expectations.check(expected, ours["kernels"])
    causes = {
        "ebbtide_launches": _launches_problem(stock, ours),
        "promised_kernels": _expected_kernels_problem(parts, expected, ours),
        "absolute_error": _absolute_error_problem(stock, ours, baseline),
        "better_than_chance": _chance_problem(stock["perplexity"], baseline),
    }
    checks |= {name: {"passed": not cause, "cause": cause} for name, cause in causes.items()}
    passed = all(check["passed"] for check in checks.values())
    return {"passed": passed, "checks": checks, "parts": parts, "stock": stock, "ebbtide": ours}


def is_chance(perplexity: float | None, vocabulary: int) -> bool:
    return perplexity is None or perplexity >= CHANCE * vocabulary


def _launches_problem(stock: Report, ours: Report) -> str | None:
    if stock["ebbtide_launches"]:
        return "ebbtide's kernels ran in the stock engine too, so nothing was compared."
    if not ours["ebbtide_launches"]:
        return "ebbtide's kernels never ran, so nothing was compared."
    return None


def _expected_kernels_problem(
    parts: dict[str, Report], expected: list[expectations.Expectation], ours: Report
) -> str | None:
    if ours["ebbtide_launches"] and not expected:
        return "ebbtide's kernels ran, but the start-up table gives it no part."
    broken = [name for name, part in parts.items() if part["status"] == "failed"]
    return f"ebbtide's kernel never ran for: {', '.join(broken)}." if broken else None


def _absolute_error_problem(stock: Report, ours: Report, baseline: Baseline) -> str | None:
    includes_quantisation = baseline.is_quantised and not baseline.is_stock
    limit = MAX_QUANTISED_MEAN_ERROR if includes_quantisation else MAX_MEAN_ERROR
    if stock["mean_error"] is None:
        return "Some log-probabilities aren't finite even without ebbtide, so nothing was compared."
    if (error := ours["mean_error"]) is None:
        return "Some log-probabilities aren't finite."
    if error <= limit:
        return None
    advice = "" if baseline.is_stock else " If stock's is too, check --reference and the options."
    return (
        f"The mean error of {error:.2f} is over {limit}, so the engine and the reference don't "
        f"compute the same model.{advice}"
    )


def _chance_problem(perplexity: float | None, baseline: Baseline) -> str | None:
    """Catches weights that didn't load. Against fp32, the errors themselves would show that."""
    if not (baseline.is_stock and is_chance(perplexity, baseline.vocabulary)):
        return None
    return (
        f"The stock engine predicts this text no better than chance among {baseline.vocabulary:,} "
        "tokens, so it may not have loaded the weights. For an untrained model, use --against fp32."
    )


def _locate(run: Run, index: int) -> Report:
    for sample in run.samples:
        if index < len(sample.logprobs):
            break
        index -= len(sample.logprobs)
    return {"prompt_length": len(sample.prompt), "position_in_answer": index}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
