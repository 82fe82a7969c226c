"""Keeps a state that has been tracked for the radix cache from being overwritten.

A request has two slots for tracked states, so that a step in flight past its end can't write the
one that the cache is about to keep. SGLang swaps them while it handles the decode before a tracking
one. A prefill in between makes it miss that swap, or make it twice. If the tracking decode joins a
mixed batch, which tracks nothing, the swap is one too many.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, compress

from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.selection import current_settings


def wrap_decode_result(
    stock: Callable[..., None], processor: object, batch: api.ScheduleBatch, result: object
) -> None:
    """Wherever SGLang may have swapped, points the next track away from the latest state."""
    stock(processor, batch, result)
    masks = batch.mamba_track_mask_cpu, batch.mamba_track_mask_next_cpu
    requests = list(chain.from_iterable(compress(batch.reqs, mask or ()) for mask in masks))
    if not (requests and current_settings()):
        return
    if api.get_exec().mamba.enable_mamba_extra_buffer_lazy:  # which has a new slot for each state
        return
    other_slot = batch.req_to_token_pool.get_mamba_ping_pong_other_idx
    for request in requests:
        if (latest := request.kv.mamba_last_track_idx) is not None:
            request.kv.mamba_next_track_idx = other_slot(latest)
