"""A Mamba-2 layer's forward, around our step or our prefill."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.layers import mamba, mamba_prefill, mamba_step
from ebbtide.engines.sglang.state_log.pool_log import log_for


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
    if not (log or mamba_prefill.takes(backend)):
        arguments = mixer, hidden_states, output, layer_id, forward_batch, mup_vector
        return stock(backend, *arguments, **options)
    projected = mixer.in_proj(hidden_states)[0]
    projected = projected if mup_vector is None else projected * mup_vector
    z, channels, dt = mamba.heads_of(mixer).mamba(projected)
    if log:
        y = mamba_step.run(backend, log, mixer, layer_id, forward_batch, channels, dt)
    else:
        y = mamba_prefill.run(backend, mixer, layer_id, channels, dt)
    result = mixer.out_proj(mixer.norm(y, z))[0]
    if output is not None:
        output[: len(result)] = result
    return result
