"""Chooses what rescores the sampled tokens: transformers in fp32, or the stock engine."""

from typing import Any, NamedTuple

from ebbtide.harness.reports import CommandError
from ebbtide.parity import memory, models, weights

AUTO, FP32, STOCK = "auto", "fp32", "stock"
BYTES_PER_WEIGHT = 5  # four in fp32, and room to convert and join them
SCORING_BYTES = 2 * 2**30


class Choice(NamedTuple):
    against: str
    note: str = ""  # why `auto` didn't take fp32


def choose(against: str, model: str, config: Any, original: str | None) -> Choice:
    """Resolves --against. `original` is --reference, the unquantised form of `model`."""
    if against == STOCK:
        if original:
            raise CommandError("--reference has no use with --against stock; drop one of them")
        return Choice(STOCK)
    name, own_config = (original, models.read_config(original)) if original else (model, config)
    if models.vocabulary(own_config) != models.vocabulary(config):
        raise CommandError(
            f"{name} has a vocabulary of {models.vocabulary(own_config):,} and {model} of "
            f"{models.vocabulary(config):,}, so it can't be the original"
        )
    if problem := _fp32_problem(name, own_config):
        if against == FP32:
            raise CommandError(f"{problem}; use --against stock")
        return Choice(STOCK, f"The stock engine is the reference, since {problem}.")
    if models.is_quantised(own_config):
        raise CommandError(
            f"{name} is quantised; give its original as --reference, or use --against stock"
        )
    if original:
        weights.check(original, own_config)
    return Choice(FP32)


def _fp32_problem(name: str, config: Any) -> str | None:
    meta_model = weights.meta_model(name, config)
    if meta_model is None:
        return f"transformers has no language model of type {config.model_type}"
    needed = BYTES_PER_WEIGHT * meta_model.num_parameters() + SCORING_BYTES
    if needed > (available := memory.available_bytes()):
        return (
            f"{name} needs about {needed / 2**30:,.1f} GiB of memory in fp32, and "
            f"{available / 2**30:,.1f} GiB is available"
        )
    return None
