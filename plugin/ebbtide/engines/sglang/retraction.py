"""Ends the step in flight before a decode server retracts a request.

Such a server backs up the request's state, and later resumes from its last output. Under the
overlap scheduler the state has already taken in that token, and would take it in twice.
"""

from __future__ import annotations

from collections.abc import Callable

from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.selection import current_settings


def wrap_update_batch(
    stock: Callable[..., object], scheduler: api.Scheduler, batch: api.ScheduleBatch
) -> object:
    if _has_state_ahead_of_output(scheduler) and _is_about_to_retract(scheduler, batch):
        step = scheduler.inflight_steps.popleft()
        scheduler.process_batch_result(step.batch, step.result)
        scheduler.last_batch = None  # so that the loop expects no result
    return stock(scheduler, batch)


def _has_state_ahead_of_output(scheduler: api.Scheduler) -> bool:
    return (
        api.get_disagg().disaggregation_mode == "decode"
        and scheduler.token_to_kv_pool_allocator.state is not None
        and len(scheduler.inflight_steps) > 0
        and current_settings() is not None
    )


def _is_about_to_retract(scheduler: api.Scheduler, batch: api.ScheduleBatch) -> bool:
    is_forced = api.envs.SGLANG_TEST_RETRACT.get()
    if is_forced and scheduler.forward_ct % api.envs.SGLANG_TEST_RETRACT_INTERVAL.get() == 0:
        return True
    running = [index for index, request in enumerate(batch.reqs) if not request.finished()]
    return bool(running) and not batch.check_decode_mem(running)
