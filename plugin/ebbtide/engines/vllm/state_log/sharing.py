"""Which of a worker's layers share the log, and what the others still need of vLLM."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch

from ebbtide.engines.common.settings import Settings
from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.layers.families import fallback_reasons_of, recurrent_layers
from ebbtide.engines.vllm.layers.served import ServedLayer
from ebbtide.engines.vllm.selection import is_selected
from ebbtide.engines.vllm.state_log.plan import RowBytes

# These layers keep only a conv's history, and read it from a request's first block alone.
ONE_BLOCK_BACKEND = "PLE_SHORT_CONV_ATTN"


def logged_layers(config: api.VllmConfig) -> dict[str, ServedLayer]:
    """A log has one shape, so it goes to the most layers of ours that are alike."""
    able = {
        name: layer
        for name, layer in recurrent_layers(config).items()
        if isinstance(layer, ServedLayer) and not layer.fallback_reasons.log
    }
    kinds = {name: (type(x), x.heads, x.description.pool_dtypes) for name, x in able.items()}
    commonest = statistics.mode(kinds.values()) if kinds else None
    return {name: layer for name, layer in able.items() if kinds[name] == commonest}


def unlogged_layers(config: api.VllmConfig) -> dict[str, api.MambaBase]:
    """The layers outside the log that need vLLM's block for each draft."""
    logged = logged_layers(config)
    others = ((name, x) for name, x in recurrent_layers(config).items() if name not in logged)
    return {name: layer for name, layer in others if not needs_one_block(layer)}


def needs_one_block(layer: api.MambaBase) -> bool:
    return layer.get_attn_backend().get_name() == ONE_BLOCK_BACKEND


def unlogged_reason(layer: api.MambaBase, settings: Settings) -> str:
    return fallback_reasons_of(layer, settings).log or "the log is for layers of another shape"


def log_row_bytes(config: api.VllmConfig) -> RowBytes:
    if not (layers := list(logged_layers(config).values())):
        return RowBytes()
    log = layers[0].allocate_log(len(layers), 1, 1, torch.device("meta"))
    return RowBytes(log.nbytes - log.cursors.nbytes, log.cursors.nbytes)


def wrap_one_block_builder(
    stock: Callable[..., None],
    builder: api.PleShortConvAttentionMetadataBuilder,
    *args: object,
    **kwargs: object,
) -> None:
    """The builder would look up the drafts' blocks too, past the end of a table that has none."""
    stock(builder, *args, **kwargs)
    if is_selected(builder.vllm_config):
        builder.num_speculative_blocks = 0
