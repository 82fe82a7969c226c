"""Keeps the log in step with SGLang, so that every state that SGLang reads is exact."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.state_log.cache import LoggedCache
from ebbtide.engines.sglang.state_log.pool_log import LastingLog, log_of


def wrap_commit(
    stock: Callable[..., None],
    cache: api.MambaPool.State,
    slots: Tensor,
    last: Tensor,
    track_slots: Tensor | None,
    tracked: Tensor | None,
    **options: object,
) -> None:
    """Commits a verify's accepted tokens. SGLang's own commit still moves the conv's histories."""
    if isinstance(cache, LoggedCache):
        rows = cache.log.commit(slots, last, track_slots, tracked)
        options |= {"skip_ssm": True, "src_indices_raw": rows}
    stock(cache, slots, last, track_slots, tracked, **options)


def wrap_reset_rows(
    stock: Callable[..., None], storage: api.StateStorage, rows: list[int], *, device: torch.device
) -> None:
    """A row's last request leaves its entries behind, whether it ended or was retracted.

    SGLang calls this on the forward stream, after any step of that request that was in flight.
    """
    stock(storage, rows, device=device)
    if log := _lasting_log(storage):
        log.forget(api.async_h2d(rows, dtype=torch.int64, device=device))


def wrap_prepare_slots(
    stock: Callable[..., None], runner: api.ModelRunner, batch: api.ForwardBatch
) -> None:
    """Runs before every forward but a decode graph's.

    An extend continues from its requests' own slots, and has decodes under mixed chunks or DP
    attention.
    """
    log = None if runner.is_draft_worker else _lasting_log(runner.token_to_kv_pool_allocator.state)
    if log and not log.takes(batch.forward_mode):
        rows = batch.req_pool_indices
        log.flush(rows, runner.req_to_token_pool.get_mamba_indices(rows))
    stock(runner, batch)


def wrap_cache_request(
    stock: Callable[..., object], component: api.MambaComponent, *, req: api.Req, **options: object
) -> object:
    """Without its extra buffer, the radix cache takes a request's own slot."""
    if not component.cache.enable_mamba_extra_buffer:
        _flush_between_steps(req, component.cache)
    return stock(component, req=req, **options)


def wrap_back_up(
    stock: Callable[..., bool], req: api.Req, cache: api.UnifiedRadixCache, *args: object
) -> bool:
    """A decode server copies a retracted request's own slot to the host."""
    _flush_between_steps(req, cache)
    return stock(req, cache, *args)


def _flush_between_steps(req: api.Req, cache: api.UnifiedRadixCache) -> None:
    """The scheduler has its own stream, and a step may be in flight on the forward stream."""
    table, allocator = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
    log, row, slot = _lasting_log(allocator.state), req.kv.req_pool_idx, req.kv.mamba_pool_idx
    if not log or row is None or slot is None:
        return
    device = torch.get_device_module(slot.device)
    device.synchronize()
    # A request that has just arrived from a prefill server still has another's entries in its row.
    api.kv_storage_of(table, allocator).reset_new_rows()
    log.flush(slot.new_tensor([row]), slot.view(1))
    device.synchronize()


def _lasting_log(storage: api.StateStorage | None) -> LastingLog | None:
    log = storage and log_of(storage.pool)
    return log if isinstance(log, LastingLog) else None
