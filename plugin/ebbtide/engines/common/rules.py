"""Which parts of a recurrent layer ebbtide serves, and why the others stay with the engine."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ebbtide.engines.common import self_check
from ebbtide.engines.common.layers import MAMBA, Kernels, RecurrentLayer
from ebbtide.engines.common.settings import Settings
from ebbtide.ops import mamba
from ebbtide.ops.delta import (
    CONV_WIDTHS,
    FLOAT_TYPES,
    KEY_DIMS,
    MAX_LOGGED_GATE_CHANNELS,
    MAX_STEP_TOKENS,
    VALUE_DIMS,
)
from ebbtide.ops.library import has_warpgroup_mma

CHUNKED_HEAD_SIZE = 128
SPLIT_HEAD_SIZE, MAX_SPLIT_GROUP = 128, 4
NARROW_HEADS = {16, 32, 64, 128}
UPDATE_STATE_SIZES = range(8, 256 + 1, 8)  # those of `selective_state_update`
NO_KERNEL = "ebbtide doesn't serve it"
NEEDS_HOPPER = "needs a Hopper GPU, and a build for 9.0a"


class FallbackReasons(NamedTuple):
    """Why each part of a layer stays with the engine. A part that ebbtide serves has None."""

    step: str | None = None  # decode
    verify: str | None = None
    prefill: str | None = None
    log: str | None = None  # deferred state writes
    split: str | None = None  # reading half of an fp32 state, where there is a log


def fallback_reasons(
    layer: RecurrentLayer,
    settings: Settings,
    from_engine: FallbackReasons,
    device: torch.device,
    logger: logging.Logger,
) -> FallbackReasons:
    """A setting comes first, then the engine's own options, and then the kernels' limits.

    The self-check is last, since it starts a process.
    """
    family = layer.family
    step = (
        settings.fallback_reason(family.step_switch)
        or from_engine.step
        or _step_limit(layer)
        or self_check.fallback_reason(device, _step_kernels(layer), logger)
    )
    if step:
        return all_with_engine(step)
    prefill: str | None = NO_KERNEL
    if switch := family.prefill_switch:
        prefill = settings.fallback_reason(switch) or from_engine.prefill or prefill_limit(layer)
    if not prefill and family.prefill_kernels:
        prefill = self_check.fallback_reason(device, family.prefill_kernels, logger)
    log = from_engine.verify or from_engine.log or _log_limit(layer)
    return FallbackReasons(
        None, from_engine.verify, prefill, log, log or split_reason(layer, settings)
    )


def all_with_engine(reason: str) -> FallbackReasons:
    return FallbackReasons(reason, reason, reason, reason, reason)


def merge(layers: Iterable[FallbackReasons]) -> FallbackReasons:
    """For layers that share a backend, where a part is ours in all of them or in none."""
    return FallbackReasons(*map(first_reason, zip(*layers, strict=True)))


def first_reason(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def state_size_limit(size: int) -> str | None:
    """The limit of Mamba's step without a log."""
    if size not in UPDATE_STATE_SIZES:
        return f"the state size {size} isn't a multiple of 8 up to 256"
    return None


def prefill_limit(layer: RecurrentLayer) -> str | None:
    return _mamba_prefill_limit(layer) if layer.family == MAMBA else _delta_prefill_limit(layer)


def _mamba_prefill_limit(layer: RecurrentLayer) -> str | None:
    if layer.heads.value_dim % mamba.PREFILL_ROWS:
        return f"head size {layer.heads.value_dim} isn't a multiple of {mamba.PREFILL_ROWS}"
    if layer.dtype not in (torch.bfloat16, torch.float16):
        return "needs --dtype bfloat16 or float16"
    return _fused_conv_limit(layer)


def _delta_prefill_limit(layer: RecurrentLayer) -> str | None:
    """Without its chunked kernel the op goes token by token, which is slow for long prompts."""
    key_dim, value_dim = layer.heads.key_dim, layer.heads.value_dim
    if key_dim != CHUNKED_HEAD_SIZE or value_dim != CHUNKED_HEAD_SIZE:
        return f"head sizes {key_dim} and {value_dim} aren't both {CHUNKED_HEAD_SIZE}"
    if layer.dtype != torch.bfloat16:
        return "needs --dtype bfloat16"
    return hopper_limit()


def split_reason(layer: RecurrentLayer, settings: Settings) -> str | None:
    """Why a log for this layer would leave its checkpoints plain."""
    if layer.pool_dtypes[1:2] != (torch.float32,):
        return "they aren't fp32"
    return settings.fallback_reason("split_state") or split_limit(layer)


def split_limit(layer: RecurrentLayer) -> str | None:
    key_heads, value_heads, key_dim, value_dim = layer.heads
    if key_dim != SPLIT_HEAD_SIZE or (layer.family != MAMBA and value_dim != SPLIT_HEAD_SIZE):
        return f"there is no kernel for heads of {key_dim} by {value_dim}"
    if layer.family != MAMBA and value_heads > MAX_SPLIT_GROUP * key_heads:
        return f"over {MAX_SPLIT_GROUP} value heads share a key head"
    if (layer.dtype, layer.pool_dtypes[0]) != (torch.bfloat16, torch.bfloat16):
        return "needs bfloat16 activations and conv histories"
    return hopper_limit()


def hopper_limit() -> str | None:
    if torch.cuda.is_available() and not has_warpgroup_mma(torch.cuda.current_device()):
        return NEEDS_HOPPER
    return None


def _step_kernels(layer: RecurrentLayer) -> Kernels:
    is_narrow = {layer.heads.key_dim, layer.heads.value_dim} <= NARROW_HEADS
    return layer.family.kernels if layer.family == MAMBA or is_narrow else "wide delta"


def _step_limit(layer: RecurrentLayer) -> str | None:
    key_dim, value_dim = layer.heads.key_dim, layer.heads.value_dim
    if any(dtype not in FLOAT_TYPES for dtype in layer.pool_dtypes):
        return f"the state's types are {layer.pool_dtypes}"
    if layer.family == MAMBA:  # whose step leaves the conv to the engine, unless it has a log
        return state_size_limit(key_dim)
    if key_dim not in KEY_DIMS or value_dim not in VALUE_DIMS:
        return f"head sizes {key_dim} and {value_dim} are not among {KEY_DIMS} and {VALUE_DIMS}"
    return _fused_conv_limit(layer) or _drafts_limit(layer)


def _log_limit(layer: RecurrentLayer) -> str | None:
    if layer.family.has_channel_gate and layer.heads.key_dim > MAX_LOGGED_GATE_CHANNELS:
        return f"the log has no layout for a gate of {layer.heads.key_dim} channels"
    if layer.family != MAMBA:  # the deferred step takes every other shape that the plain one does
        return None
    if layer.heads.value_dim not in mamba.HEAD_DIMS:
        return f"the log has no layout for head size {layer.heads.value_dim}"
    if layer.heads.key_dim not in mamba.STATE_SIZES:
        return f"the log has no layout for state size {layer.heads.key_dim}"
    return _fused_conv_limit(layer) or _drafts_limit(layer)


def _fused_conv_limit(layer: RecurrentLayer) -> str | None:
    if layer.conv_width not in CONV_WIDTHS:
        return f"conv width {layer.conv_width} is not among {CONV_WIDTHS}"
    if layer.conv_activation not in ("silu", "swish"):
        return f"the conv's activation is {layer.conv_activation}, not SiLU"
    return None


def _drafts_limit(layer: RecurrentLayer) -> str | None:
    if layer.drafts >= MAX_STEP_TOKENS:
        return f"{layer.drafts} draft tokens are more than {MAX_STEP_TOKENS - 1}"
    return None
