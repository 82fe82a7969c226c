"""Keeps a recurrent state in step with the text of a request whose input is streamed.

When an answer ends, vLLM takes the request back to its last kept token. That is enough for a cache
of keys, but a state can't go back. So such a request starts again, as a preempted one does, from
the last state that the prefix cache has.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from weakref import WeakSet

from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.selection import is_selected

_must_recompute: WeakSet[api.Request] = WeakSet()


def wrap_stop(stock: Callable[..., bool], scheduler: api.Scheduler, request: api.Request) -> bool:
    if request.resumable and _state_may_be_unusable(scheduler, request):
        _must_recompute.add(request)
    return stock(scheduler, request)


def _state_may_be_unusable(scheduler: api.Scheduler, request: api.Request) -> bool:
    """A step in flight, or a draft accepted after the stop, takes the state too far. And prefill
    can't read a state as a verify or ReplaySSM leaves it."""
    config = scheduler.vllm_config
    if not (scheduler.has_mamba_layers and is_selected(config)):
        return False
    return bool(
        request.num_in_flight_tokens
        or scheduler.num_spec_tokens
        or config.cache_config.use_replayssm
    )


def wrap_next_input(
    stock: Callable[..., bool], scheduler: api.Scheduler, request: api.Request, update: object
) -> bool:
    """The request has held its blocks until now, so that the cache can't evict them."""
    if request in _must_recompute:
        _must_recompute.remove(request)
        if request.num_computed_tokens:  # otherwise vLLM has preempted it already
            _preempt(scheduler, request)
    return stock(scheduler, request, update)


def _preempt(scheduler: api.Scheduler, request: api.Request) -> None:
    """vLLM preempts only a running request, and queues it. This one keeps its status and queue."""
    status, request.status = request.status, api.RequestStatus.RUNNING
    scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
    scheduler.waiting.remove_request(request)
    request.status = status
