"""Runs a Mamba-2 layer's prompts, conv included, in one call of our prefill."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.layers import mamba
from ebbtide.engines.sglang.layers.prompts import route_prompts
from ebbtide.engines.sglang.selection import current_settings
from ebbtide.engines.sglang.state_log.pool_log import NULL_SLOT
from ebbtide.ops.mamba import prefill_mamba

IS_ADOPTED = "ebbtide_serves_prefill"  # the attribute of such a backend
ROUTING = "ebbtide_routing"  # the attribute of the metadata of a batch that we take


def adopt(runner: api.ModelRunner, backend: object, settings: Settings) -> str | None:
    """Takes the prompts of a runner with Mamba-2 layers, or returns why not."""
    if type(backend) is not api.Mamba2AttnBackend:
        return f"the backend is {type(backend).__name__}"
    if reason := mamba.merged_reasons(runner, settings).prefill:
        return reason
    if len(mamba.mixers_of(runner)) != len(backend.state_pool.mamba_cache.temporal):
        return "other layers need the metadata of SGLang's scan"
    setattr(backend, IS_ADOPTED, True)
    return None


def wrap_precompile(stock: Callable[..., None], runner: api.ModelRunner) -> None:
    """Nemotron-H compiles SGLang's conv and scan here, for many shapes of batch."""
    settings = current_settings()
    is_candidate = not runner.is_draft_worker and mamba.mixers_of(runner)
    if not (settings and is_candidate) or mamba.merged_reasons(runner, settings).prefill:
        stock(runner)


def wrap_init_metadata(
    stock: Callable[..., None], backend: api.Mamba2AttnBackend, forward_batch: api.ForwardBatch
) -> None:
    """Leaves out the chunks of SGLang's scan, which it finds by waiting for the GPU."""
    mode = forward_batch.logical_forward_mode
    if not (hasattr(backend, IS_ADOPTED) and mode.is_extend_without_speculative()):
        return stock(backend, forward_batch)
    common = backend._forward_metadata(forward_batch)
    metadata = backend.forward_metadata = api.Mamba2Metadata(
        **vars(common),
        num_prefills=forward_batch.batch_size,
        num_prefill_tokens=common.logical_num_tokens,
        num_decodes=0,  # In a mixed chunk, each is a prompt of one token.
    )
    setattr(metadata, ROUTING, route_prompts(metadata, forward_batch))


def takes(backend: api.Mamba2AttnBackend) -> bool:
    return hasattr(backend.forward_metadata, ROUTING)


def run(
    backend: api.Mamba2AttnBackend,
    mixer: api.MambaMixer2,
    layer_id: int,
    channels: Tensor,
    dt: Tensor,
) -> Tensor:
    """The conv and the recurrence. It also writes the states that the radix cache will keep."""
    metadata, cache = backend.forward_metadata, backend.state_layer_cache(layer_id)
    routing: dict[str, Any] = getattr(metadata, ROUTING)
    x, B, C = mamba.heads_of(mixer).xbc(channels)
    arguments = mamba.layer_arguments(mixer, cache) | routing
    y = prefill_mamba(x, dt, mixer.A, B, C, **arguments, null_slot=NULL_SLOT)
    y[int(metadata.logical_num_tokens) :].zero_()  # padding for other ranks' tokens
    return y.flatten(1)
