"""vLLM's flags for stochastic rounding of Mamba-2 states.

vLLM refuses them where its own kernel can't round. With ebbtide selected, that check waits until
the model is built, and applies only if some recurrent layer doesn't round on our kernels.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ebbtide.vllm import families, selection, startup

DEFAULT_ROUNDS = 10


def arguments(mamba_config: Any, state: Tensor) -> dict[str, Any]:
    """For one op call. The seed is drawn on the device, so each replay of a graph has a new one."""
    if not mamba_config.enable_stochastic_rounding:
        return {}
    return {
        "rand_seed": torch.randint(2**32, (1,), device=state.device),
        "philox_rounds": mamba_config.stochastic_rounding_philox_rounds or DEFAULT_ROUNDS,
    }


@contextmanager
def postponing_check(engine_args: Any, *_: object, **__: object) -> Iterator[None]:
    """Surrounds the making of a config from the engine's arguments."""
    if not (engine_args.enable_mamba_cache_stochastic_rounding and selection.names_us(engine_args)):
        yield
        return

    from vllm.config import MambaConfig

    stock = MambaConfig.__post_init__

    def check_all_else(mamba_config: Any) -> None:
        others = copy.copy(mamba_config)
        others.enable_stochastic_rounding = False
        stock(others)

    MambaConfig.__post_init__ = check_all_else
    try:
        yield
    finally:
        MambaConfig.__post_init__ = stock


def check(engine: Any, config: Any) -> None:
    """Runs in the engine core, before the model's first forward pass."""
    if not (selection.settings_of(config) and config.mamba_config.enable_stochastic_rounding):
        return
    try:
        config.mamba_config.__post_init__()
    except ValueError as refusal:
        reports = engine.model_executor.collective_rpc(why_not_ours)
        if reason := next(filter(None, reports), None):
            raise ValueError(
                f"ebbtide can't round this model's states: {reason}. {refusal}"
            ) from None


def why_not_ours(worker: Any) -> str | None:
    """Runs in each worker."""
    settings = selection.settings_of(worker.vllm_config)
    assert settings
    for layer in startup.recurrent_layers(worker.vllm_config).values():
        if families.family_of(layer) is not families.MAMBA:
            return f"{type(layer).__name__} is not a Mamba-2 layer"
        if reason := families.MAMBA.why_stock(layer, settings):
            return reason
    return None
