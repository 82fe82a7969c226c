"""Runs a Mamba-2 layer's verify, conv included, in one launch on the log."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ebbtide.engines.common import rules
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.layers import mamba
from ebbtide.engines.sglang.state_log import deferral
from ebbtide.engines.sglang.state_log.cache import LoggedCache
from ebbtide.ops.mamba import deferred_mamba_step


def adopt(runner: api.ModelRunner, backend: object, settings: Settings) -> str | None:
    """Gives the pool of a runner with Mamba-2 layers a log, or returns why not."""
    if type(backend) is not api.Mamba2AttnBackend:
        return f"the backend is {type(backend).__name__}"
    mixers = mamba.mixers_of(runner)
    reasons = rules.merge(mamba.fallback_reasons_of(x, runner, settings) for x in mixers)
    described = [mamba.describe(mixer, runner) for mixer in mixers]
    return reasons.log or deferral.adopt(runner, backend.state_pool, described, settings)


def wrap_forward(
    stock: Callable[..., Tensor],
    backend: api.Mamba2AttnBackend,
    mixer: api.MambaMixer2,
    hidden_states: Tensor,
    output: Tensor | None,
    layer_id: int,
    *args: object,
    **kwargs: object,
) -> Tensor:
    cache = backend.state_pool.mamba_cache
    layer: api.MambaMixer2 | _LoggedMixer = mixer
    if isinstance(cache, LoggedCache) and backend.forward_metadata.is_target_verify:
        layer = _LoggedMixer(mixer, cache, backend.state_layer(layer_id).view_layer_id)
    return stock(backend, layer, hidden_states, output, layer_id, *args, **kwargs)


@dataclass
class _LoggedMixer:
    """Stands in for a mixer in the backend's call, so that the backend's own code still runs."""

    mixer: api.MambaMixer2
    cache: LoggedCache
    layer: int

    def forward(
        self,
        *,
        hidden_states: Tensor,
        output: Tensor | None,
        layer_cache: api.MambaPool.State,
        metadata: api.Mamba2Metadata,
        mup_vector: Tensor | None,
        **unused: object,
    ) -> tuple[Tensor, None, None]:
        mixer, heads = self.mixer, mamba.heads_of(self.mixer)
        projected = mixer.in_proj(hidden_states)[0]
        z, channels, dt = heads.mamba(projected if mup_vector is None else projected * mup_vector)
        slots = metadata.mamba_cache_indices[: metadata.num_decodes]
        tokens, routing = self.cache.step(self.layer, slots, len(z), metadata.draft_token_num)
        x, B, C = heads.xbc(channels[:tokens])
        y = z.new_empty(z.shape)
        deferred_mamba_step(
            *(x, dt[:tokens], mixer.A, B, C, layer_cache.temporal),
            **routing,
            conv_state=layer_cache.conv[0],
            conv_weight=mixer.conv1d.weight[:, 0],
            conv_bias=mixer.conv1d.bias,
            D=mixer.D,
            dt_bias=mixer.dt_bias,
            arrivals=self.cache.arrivals,
            out=y[:tokens].view(x.shape),
        )
        y[tokens:].zero_()  # padding for other ranks' tokens
        result = mixer.out_proj(mixer.norm(y, z))[0]
        if output is not None:
            output[: len(result)] = result
        return result, None, None
