"""The parity limits. Each bounds a figure of ebbtide's run as a multiple of stock's."""

import math

import torch
from torch import Tensor

from ebbtide.cli.output import Report
from ebbtide.cli.parity.records import Run
from ebbtide.cli.probe import our_launches

LIMITS = {"mean_error": 1.15, "p99.9_error": 1.5, "max_error": 4.0, "perplexity": 1.001}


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


def judge(stock: Report, ours: Report) -> Report:
    checks = {}
    for name, limit in LIMITS.items():
        known = None not in (stock[name], ours[name])
        checks[name] = {
            "ratio": ours[name] / stock[name] if known and stock[name] else None,
            "limit": limit,
            "passed": known and ours[name] <= limit * stock[name],
        }
    checks["ebbtide_launches"] = {
        "passed": ours["ebbtide_launches"] > stock["ebbtide_launches"] == 0
    }
    passed = all(check["passed"] for check in checks.values())
    return {"passed": passed, "checks": checks, "stock": stock, "ebbtide": ours}


def _locate(run: Run, index: int) -> Report:
    for sample in run.samples:
        if index < len(sample.logprobs):
            break
        index -= len(sample.logprobs)
    return {"prompt_length": len(sample.prompt), "position_in_answer": index}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
