"""The parity limits, and what a pair of runs comes to."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ebbtide.harness import promises
from ebbtide.harness.probe import our_launches
from ebbtide.harness.reports import Report
from ebbtide.parity.records import Run

# Each bounds a figure of ebbtide's run as a multiple of stock's.
LIMITS = {"mean_error": 1.15, "p99.9_error": 1.5, "max_error": 4.0, "perplexity": 1.001}
# Stock's steps share some rounding with its prefill, so they can be closer to it than ours are.
LIMITS_AGAINST_STOCK = LIMITS | {"mean_error": 2.0, "p99.9_error": 2.5}
# They can even be equal to it. Noise counts as no less than a quiet bf16 model's against fp32.
LEAST_NOISE = {"mean_error": 0.005, "p99.9_error": 0.025, "max_error": 0.05}
# Mean errors beyond these aren't rounding, whatever stock's are.
MOST_ERROR, MOST_QUANTISED_ERROR = 0.2, 0.5
CHANCE = 0.5  # a perplexity of this share of the vocabulary


class Standard(NamedTuple):
    """What the errors were measured against."""

    is_stock: bool  # its prefill, and otherwise transformers in fp32
    vocabulary: int
    is_quantised: bool = False  # the engine's weights


def figures(run: Run, reference_logprobs: Tensor) -> Report:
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
    stock: Report, ours: Report, promised: list[promises.Promise], standard: Standard
) -> Report:
    checks = {}
    for name, limit in (LIMITS_AGAINST_STOCK if standard.is_stock else LIMITS).items():
        noise, known = stock[name], None not in (stock[name], ours[name])
        if known and standard.is_stock:
            noise = max(noise, LEAST_NOISE.get(name, 0))
        checks[name] = {
            "ratio": ours[name] / noise if known and noise else None,
            "limit": limit,
            "passed": known and ours[name] <= limit * noise,
        }
    parts = promises.check(promised, ours["kernels"])
    causes = {
        "ebbtide_launches": _why_nothing_compared(stock, ours),
        "promised_kernels": _why_promise_broken(parts, promised, ours),
        "absolute_error": _why_another_model(ours["mean_error"], standard),
        "better_than_chance": _why_no_weights(stock["perplexity"], standard),
    }
    checks |= {name: {"passed": not cause, "cause": cause} for name, cause in causes.items()}
    passed = all(check["passed"] for check in checks.values())
    return {"passed": passed, "checks": checks, "parts": parts, "stock": stock, "ebbtide": ours}


def is_chance(perplexity: float | None, vocabulary: int) -> bool:
    return perplexity is None or perplexity >= CHANCE * vocabulary


def _why_nothing_compared(stock: Report, ours: Report) -> str | None:
    if stock["ebbtide_launches"]:
        return "ebbtide's kernels ran in the stock engine too, so nothing was compared."
    if not ours["ebbtide_launches"]:
        return "ebbtide's kernels never ran, so nothing was compared."
    return None


def _why_promise_broken(
    parts: dict[str, Report], promised: list[promises.Promise], ours: Report
) -> str | None:
    if ours["ebbtide_launches"] and not promised:
        return "ebbtide's kernels ran, but the start-up table gives it no part."
    broken = [name for name, part in parts.items() if part["status"] == "failed"]
    return f"ebbtide's kernel never ran for: {', '.join(broken)}." if broken else None


def _why_another_model(error: float | None, standard: Standard) -> str | None:
    is_rounded_twice = standard.is_quantised and not standard.is_stock
    limit = MOST_QUANTISED_ERROR if is_rounded_twice else MOST_ERROR
    if error is None:
        return "Some log-probabilities aren't finite."
    if error <= limit:
        return None
    advice = "" if standard.is_stock else " If stock's is too, check --reference and the options."
    return (
        f"The mean error of {error:.2f} is over {limit}, so the engine and the reference don't "
        f"compute the same model.{advice}"
    )


def _why_no_weights(perplexity: float | None, standard: Standard) -> str | None:
    """Agreement with fp32 shows that the engine has the checkpoint's weights, even random ones."""
    if not (standard.is_stock and is_chance(perplexity, standard.vocabulary)):
        return None
    return (
        f"The stock engine predicts this text no better than chance among {standard.vocabulary:,} "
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
