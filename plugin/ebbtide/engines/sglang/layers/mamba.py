"""SGLang's Mamba layers as we describe them, and their update on `selective_state_update`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ebbtide.engines.common import rules, self_check
from ebbtide.engines.common.layers import MAMBA, RecurrentLayer
from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.rules import FallbackReasons
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import REPLACES
from ebbtide.engines.sglang import api, logger
from ebbtide.engines.sglang.api import get_exec
from ebbtide.engines.sglang.layers.families import pool_dtypes_of
from ebbtide.engines.sglang.selection import current_settings
from ebbtide.ops.ssu import selective_state_update

LEAST_DECODES = 16
DETAIL = f"decodes of a 16-bit state, or of under {LEAST_DECODES} requests, stay on SGLang's kernel"
# SGLang decodes it with Mamba-2's update.
MAMBA1 = MAMBA._replace(label="Mamba-1", prefill_switch=None)
# By name, since SGLang can import the module only with a GPU.
MAMBA1_MIXER = "sglang.srt.layers.attention.mamba.mamba1.MambaMixer1"


def mixers_of(runner: api.ModelRunner) -> list[api.MambaMixer2]:
    return [module for module in runner.model.modules() if isinstance(module, api.MambaMixer2)]


def heads_of(mixer: api.MambaMixer2) -> Heads:
    groups, heads = mixer.n_groups // mixer.tp_size, mixer.num_heads // mixer.tp_size
    return Heads(groups, heads, mixer.ssm_state_size, mixer.head_dim)


def layer_arguments(mixer: api.MambaMixer2, cache: api.MambaPool.State) -> dict[str, Any]:
    """The pools and the weights, as our step and our prefill both take them."""
    return {
        "state": cache.temporal,
        "conv_state": cache.conv[0],
        "conv_weight": mixer.conv1d.weight[:, 0],
        "conv_bias": mixer.conv1d.bias,
        "D": mixer.D,
        "dt_bias": mixer.dt_bias,
    }


def describe(mixer: api.MambaMixer2, runner: api.ModelRunner) -> RecurrentLayer:
    dtype = runner.model_config.dtype  # The runner has none until its model has loaded.
    return RecurrentLayer(
        family=MAMBA,
        heads=heads_of(mixer),
        dtype=dtype,
        pool_dtypes=pool_dtypes_of(runner),
        conv_width=mixer.conv1d.weight.shape[2],
        conv_activation=mixer.activation,
    )


def fallback_reasons_of(
    mixer: api.MambaMixer2, runner: api.ModelRunner, settings: Settings, device: torch.device
) -> FallbackReasons:
    """The log and prefill run the mixer's own maths, which a subclass may have changed."""
    subclass = None if type(mixer) is api.MambaMixer2 else f"the layer is {type(mixer).__name__}"
    from_engine = FallbackReasons(_step_obstacle(), prefill=subclass, log=subclass)
    return rules.fallback_reasons(describe(mixer, runner), settings, from_engine, device, logger)


def merged_reasons(
    runner: api.ModelRunner, settings: Settings, device: torch.device | None = None
) -> FallbackReasons:
    device = device or torch.device(runner.device)
    return rules.merge(fallback_reasons_of(x, runner, settings, device) for x in mixers_of(runner))


def mamba1_fallback_reasons(
    states: Tensor, runner: api.ModelRunner, settings: Settings
) -> FallbackReasons:
    """SGLang's Mamba-1 has no verify, so a 16-bit state leaves us no batch."""
    step = _update_obstacle(states.shape[-1], torch.device(runner.device), settings)
    narrow = None if states.dtype == torch.float32 else "needs an fp32 state"
    return FallbackReasons(step or narrow, log="the log has no layout for Mamba-1")


def _step_obstacle() -> str | None:
    options = get_exec()
    if options.deterministic.enable_deterministic_inference:
        return "deterministic inference is on"
    if options.mamba.enable_mamba_cache_stochastic_rounding:
        return "stochastic rounding is on"
    if options.mamba.enable_linear_replayssm_spec:
        return "ReplaySSM has its own state layout"
    return None


def step_detail(log_takes_decodes: bool = False) -> str:
    """What the start-up table adds to the row for Mamba's steps."""
    named = get_exec().mamba.mamba_backend
    replaced = [] if named in (None, "triton") else [REPLACES.format(f"--mamba-backend {named}")]
    return "; ".join(replaced if log_takes_decodes else [*replaced, DETAIL])


def wrap_update(
    stock: Callable[..., None], backend: object, state: Tensor, x: Tensor, *args: Any, **kwargs: Any
) -> None:
    settings = current_settings()
    if (
        settings
        and _is_faster(state, x)
        and not _update_obstacle(state.shape[-1], state.device, settings)
    ):
        update(state, x, *args, **kwargs)
    else:
        stock(backend, state, x, *args, **kwargs)


def _is_faster(state: Tensor, x: Tensor) -> bool:
    is_verify = x.ndim == 4
    return is_verify or (state.dtype == torch.float32 and len(x) >= LEAST_DECODES)


def _update_obstacle(state_size: int, device: torch.device, settings: Settings) -> str | None:
    """The rules for a step, from the state alone, since SGLang's call doesn't name its layer."""
    return (
        settings.fallback_reason(MAMBA.step_switch)
        or _step_obstacle()
        or rules.state_size_limit(state_size)
        or self_check.fallback_reason(device, MAMBA.kernels, logger)
    )


def update(state: Tensor, x: Tensor, *operands: Any, **options: Any) -> None:
    """Takes the arguments of SGLang's backends."""
    if (rows := options.get("intermediate_state_indices")) is not None:
        options["intermediate_state_indices"] = rows[: len(x)]
    options.pop("cache_steps", None)
    selective_state_update(state, x, *operands, **options)
