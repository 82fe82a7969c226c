"""Mamba-2's state update, on `selective_state_update`."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from ebbtide.engines.common.self_check import why_not_on
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import REPLACES
from ebbtide.engines.sglang import logger
from ebbtide.engines.sglang.selection import current_settings
from ebbtide.ops.ssu import selective_state_update

STATE_SIZES = range(8, 256 + 1, 8)
LEAST_DECODES = 16
DETAIL = f"decodes of a 16-bit state, or of under {LEAST_DECODES} requests, stay on SGLang's kernel"


def why_stock(state_size: int, device: torch.device | str, settings: Settings) -> str | None:
    options = get_exec()
    if problem := settings.why_off("mamba_decode"):
        return problem
    if options.deterministic.enable_deterministic_inference:
        return "deterministic inference is on"
    if options.mamba.enable_mamba_cache_stochastic_rounding:
        return "stochastic rounding is on"
    if options.mamba.enable_linear_replayssm_spec:
        return "ReplaySSM has its own state layout"
    if state_size not in STATE_SIZES:
        return f"the state size {state_size} isn't a multiple of 8 up to 256"
    return why_not_on(torch.device(device), "mamba", logger)


def describe() -> str:
    """For the start-up table."""
    named = get_exec().mamba.mamba_backend
    replaced = [] if named in (None, "triton") else [REPLACES.format(f"--mamba-backend {named}")]
    return "; ".join([*replaced, DETAIL])


def is_faster(state: Tensor, x: Tensor) -> bool:
    is_verify = x.ndim == 4
    return is_verify or (state.dtype == torch.float32 and len(x) >= LEAST_DECODES)


def update(state: Tensor, x: Tensor, *operands: Any, **options: Any) -> None:
    """Takes the arguments of SGLang's backends."""
    if (rows := options.get("intermediate_state_indices")) is not None:
        options["intermediate_state_indices"] = rows[: len(x)]
    options.pop("cache_steps", None)
    selective_state_update(state, x, *operands, **options)


def updating(
    stock: Callable[..., None], backend: Any, state: Tensor, x: Tensor, *args: Any, **kwargs: Any
) -> None:
    settings = current_settings()
    if settings and is_faster(state, x) and not why_stock(state.shape[-1], x.device, settings):
        update(state, x, *args, **kwargs)
    else:
        stock(backend, state, x, *args, **kwargs)
