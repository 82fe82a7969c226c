"""Runs a Mamba-2 layer's decode or verify, conv included, in one launch on the log."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ebbtide.engines.common import rules
from ebbtide.engines.common.layers import RecurrentLayer
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.layers import mamba
from ebbtide.engines.sglang.state_log import deferral
from ebbtide.engines.sglang.state_log.pool_log import LastingLog, VerifyLog, log_for
from ebbtide.ops.mamba import deferred_mamba_step


def adopt(runner: api.ModelRunner, backend: object, settings: Settings) -> str | None:
    """Gives the pool of a runner with Mamba-2 layers a log, or returns why not."""
    if type(backend) is not api.Mamba2AttnBackend:
        return f"the backend is {type(backend).__name__}"
    reason = _log_obstacle(runner, settings, torch.device(runner.device))
    return reason or deferral.adopt(runner, backend.state_pool, _describe(runner), settings)


def loggable_layers(
    runner: api.ModelRunner, settings: Settings, device: torch.device
) -> list[RecurrentLayer]:
    """The runner's Mamba-2 layers, if our deferred step can serve them all."""
    layers = _describe(runner)
    if not layers or runner.model_config.attention_arch is api.AttentionArch.SSM:
        return []
    return [] if _log_obstacle(runner, settings, device) else layers


def _describe(runner: api.ModelRunner) -> list[RecurrentLayer]:
    return [mamba.describe(mixer, runner) for mixer in mamba.mixers_of(runner)]


def _log_obstacle(runner: api.ModelRunner, settings: Settings, device: torch.device) -> str | None:
    mixers = mamba.mixers_of(runner)
    return rules.merge(mamba.fallback_reasons_of(x, runner, settings, device) for x in mixers).log


def wrap_forward(
    stock: Callable[..., Tensor],
    backend: api.Mamba2AttnBackend,
    mixer: api.MambaMixer2,
    hidden_states: Tensor,
    output: Tensor | None,
    layer_id: int,
    forward_batch: api.ForwardBatch,
    mup_vector: Tensor | None = None,
    **options: object,
) -> Tensor:
    log = log_for(backend.state_pool, forward_batch)
    if not log:
        arguments = mixer, hidden_states, output, layer_id, forward_batch, mup_vector
        return stock(backend, *arguments, **options)
    projected = mixer.in_proj(hidden_states)[0]
    projected = projected if mup_vector is None else projected * mup_vector
    z, channels, dt = mamba.heads_of(mixer).mamba(projected)
    y = _step(backend, log, mixer, layer_id, forward_batch, channels, dt)
    result = mixer.out_proj(mixer.norm(y, z))[0]
    if output is not None:
        output[: len(result)] = result
    return result


def _step(
    backend: api.Mamba2AttnBackend,
    log: VerifyLog,
    mixer: api.MambaMixer2,
    layer_id: int,
    batch: api.ForwardBatch,
    channels: Tensor,
    dt: Tensor,
) -> Tensor:
    """The conv and the recurrence."""
    metadata, cache = backend.forward_metadata, backend.state_layer_cache(layer_id)
    layer, slots = backend.state_layer(layer_id).view_layer_id, metadata.mamba_cache_indices
    tokens, routing = log.route(layer, batch, slots, len(channels))
    x, B, C = mamba.heads_of(mixer).xbc(channels)
    y = x.new_empty(x.shape)
    deferred_mamba_step(
        *(x[:tokens], dt[:tokens], mixer.A, B[:tokens], C[:tokens], cache.temporal),
        **routing,
        conv_state=cache.conv[0],
        conv_weight=mixer.conv1d.weight[:, 0],
        conv_bias=mixer.conv1d.bias,
        D=mixer.D,
        dt_bias=mixer.dt_bias,
        arrivals=log.arrivals,
        out=y[:tokens],
    )
    y[tokens:].zero_()  # padding for other ranks' tokens
    if isinstance(log, LastingLog) and tokens and batch.forward_mode.is_decode():
        backend._track_mamba_state_decode(batch, cache.conv[0], cache.temporal, slots, layer_id)
        log.end_decode(routing, batch.mamba_track_mask, metadata.mamba_track_indices)
    return y.flatten(1)
