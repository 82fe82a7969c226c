"""Runs a Mamba-2 layer's decode or verify, conv included, in one launch on the log."""

from __future__ import annotations

import torch
from torch import Tensor

from ebbtide.engines.common.layers import RecurrentLayer
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.layers import mamba
from ebbtide.engines.sglang.state_log import deferral
from ebbtide.engines.sglang.state_log.pool_log import LastingLog, VerifyLog
from ebbtide.ops.mamba import deferred_mamba_step


def adopt(runner: api.ModelRunner, backend: object, settings: Settings) -> str | None:
    """Gives the pool of a runner with Mamba-2 layers a log, or returns why not."""
    if type(backend) is not api.Mamba2AttnBackend:
        return f"the backend is {type(backend).__name__}"
    reason = mamba.merged_reasons(runner, settings).log
    return reason or deferral.adopt(runner, backend.state_pool, _describe(runner), settings)


def loggable_layers(
    runner: api.ModelRunner, settings: Settings, device: torch.device
) -> list[RecurrentLayer]:
    """The runner's Mamba-2 layers, if our deferred step can serve them all."""
    layers = _describe(runner)
    if not layers or runner.model_config.attention_arch is api.AttentionArch.SSM:
        return []
    return [] if mamba.merged_reasons(runner, settings, device).log else layers


def _describe(runner: api.ModelRunner) -> list[RecurrentLayer]:
    return [mamba.describe(mixer, runner) for mixer in mamba.mixers_of(runner)]


def run(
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
        *(x[:tokens], dt[:tokens], mixer.A, B[:tokens], C[:tokens]),
        **mamba.layer_arguments(mixer, cache) | routing,
        arrivals=log.arrivals,
        out=y[:tokens],
    )
    y[tokens:].zero_()  # padding for other ranks' tokens
    if isinstance(log, LastingLog) and tokens and batch.forward_mode.is_decode():
        backend._track_mamba_state_decode(batch, cache.conv[0], cache.temporal, slots, layer_id)
        log.end_decode(routing, batch.mamba_track_mask, metadata.mamba_track_indices)
    return y.flatten(1)
