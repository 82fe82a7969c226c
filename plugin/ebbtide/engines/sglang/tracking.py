"""Keeps a state that a decode has tracked for the radix cache from being overwritten.

A request has two slots for tracked states, so that a step in flight past its end can't write the
one that the cache is about to keep. SGLang swaps them while it handles the decode before a tracking
one. If a prefill came in between, it misses that swap, or makes it twice.
"""

from __future__ import annotations

from collections.abc import Callable

from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.selection import current_settings


def wrap_decode_result(
    stock: Callable[..., None], processor: object, batch: api.ScheduleBatch, result: object
) -> None:
    stock(processor, batch, result)
    mask = batch.mamba_track_mask_cpu
    if not (mask and any(mask) and current_settings()):
        return
    if api.get_exec().mamba.enable_mamba_extra_buffer_lazy:  # which has a new slot for each state
        return
    tracks = zip(batch.reqs, mask, batch.mamba_track_buffer_indices, strict=True)
    for request, has_tracked, position in tracks:
        if has_tracked and request.kv.mamba_next_track_idx == position:
            other = batch.req_to_token_pool.get_mamba_ping_pong_other_idx(position)
            request.kv.mamba_next_track_idx = other
