"""vLLM's flags for stochastic rounding of Mamba-2 states.

vLLM refuses them where its own kernel can't round. With ebbtide selected, that check waits until
the model is built, and applies only if some recurrent layer doesn't round on our kernels.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ebbtide.engines.common.layers import MAMBA
from ebbtide.engines.common.rules import first_reason
from ebbtide.engines.vllm import api, selection
from ebbtide.engines.vllm.layers import families

_is_postponed = ContextVar("is_postponed", default=False)


@contextmanager
def check_postponed() -> Iterator[None]:
    token = _is_postponed.set(True)
    try:
        yield
    finally:
        _is_postponed.reset(token)


def wrap_validate(stock: Callable[..., None], mamba_config: api.MambaConfig) -> None:
    if _is_postponed.get() and mamba_config.enable_stochastic_rounding:
        mamba_config = copy.copy(mamba_config)
        mamba_config.enable_stochastic_rounding = False
    stock(mamba_config)


def check(engine: api.EngineCore, config: api.VllmConfig) -> None:
    """Runs in the engine core, before the model's first forward pass."""
    if not config.mamba_config.enable_stochastic_rounding:
        return
    try:
        config.mamba_config.__post_init__()
    except ValueError as refusal:
        reports = engine.model_executor.collective_rpc(fallback_reason)
        if reason := first_reason(reports):
            raise ValueError(
                f"ebbtide can't round this model's states: {reason}. {refusal}"
            ) from None


def fallback_reason(worker: api.Worker) -> str | None:
    """Why some layer of this worker doesn't round on our kernels."""
    settings = selection.settings_of(worker.vllm_config)
    assert settings
    for layer in families.recurrent_layers(worker.vllm_config).values():
        if families.family_of(layer) != MAMBA:
            return f"{type(layer).__name__} is not a Mamba-2 layer"
        if reason := families.fallback_reasons_of(layer, settings).step:
            return reason
    return None
