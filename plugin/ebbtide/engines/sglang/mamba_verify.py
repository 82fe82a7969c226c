"""Runs a Mamba-2 layer's verify, conv included, in one launch on the log."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.layers.attention.hybrid_linear_attn_backend import Mamba2AttnBackend
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from torch import Tensor

from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.rules import why_no_mamba_log, why_not_fused
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import mamba, verify_log
from ebbtide.engines.sglang.contract import MAMBA_LAYER_ATTRIBUTES, SGLANG
from ebbtide.engines.sglang.verify_log import LoggedCache
from ebbtide.ops.mamba import deferred_mamba_step


def adopt(runner: Any, backend: Any, settings: Settings) -> str | None:
    """Gives the pool of a runner with Mamba-2 layers a log, or says why not."""
    mixers = [module for module in runner.model.modules() if isinstance(module, MambaMixer2)]
    if type(backend) is not Mamba2AttnBackend:
        return f"the backend is {type(backend).__name__}"
    if problem := next(filter(None, (_why_unfit(x, runner, settings) for x in mixers)), None):
        return problem
    layers = list(map(_heads_of, mixers))
    if problem := verify_log.why_off(runner, backend.state_pool, layers, settings):
        return problem
    LoggedCache.take_over(backend.state_pool, layers[0].key_heads, has_channel_gate=False)
    return None


def _why_unfit(mixer: Any, runner: Any, settings: Settings) -> str | None:
    if type(mixer) is not MambaMixer2:
        return f"the layer is {type(mixer).__name__}"
    return (
        SGLANG.why_lacking(mixer, "MambaMixer2", MAMBA_LAYER_ATTRIBUTES.split())
        or mamba.why_stock(mixer.ssm_state_size, runner.device, settings)
        or why_not_fused(mixer.conv1d.weight.shape[2], mixer.activation, drafts=0)
        or why_no_mamba_log(mixer.head_dim, mixer.ssm_state_size)
    )


def _heads_of(mixer: Any) -> Heads:
    groups, heads = mixer.n_groups // mixer.tp_size, mixer.num_heads // mixer.tp_size
    return Heads(groups, heads, mixer.ssm_state_size, mixer.head_dim)


def forwarding(
    forward: Callable[..., Tensor],
    backend: Any,
    mixer: Any,
    hidden_states: Tensor,
    output: Tensor | None,
    layer_id: int,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    cache = backend.state_pool.mamba_cache
    if isinstance(cache, LoggedCache) and backend.forward_metadata.is_target_verify:
        mixer = _Verifier(mixer, cache, backend.state_layer(layer_id).view_layer_id)
    return forward(backend, mixer, hidden_states, output, layer_id, *args, **kwargs)


@dataclass
class _Verifier:
    """Stands in for a mixer."""

    mixer: Any
    cache: LoggedCache
    layer: int

    def forward(
        self,
        *,
        hidden_states: Tensor,
        output: Tensor | None,
        layer_cache: Any,
        metadata: Any,
        mup_vector: Tensor | None,
        **for_sglangs_kernels: Any,
    ) -> tuple[Tensor, None, None]:
        mixer, heads = self.mixer, _heads_of(self.mixer)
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
