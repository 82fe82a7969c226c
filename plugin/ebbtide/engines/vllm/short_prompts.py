"""Keeps placeholder drafts out of the state of a prompt that has one token.

vLLM pads such a prompt to the length of a verify, and then runs all of it as a prefill, which can't
take the padding back.
"""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.selection import is_selected

_unanswered: WeakKeyDictionary[api.Scheduler, list[api.Request]] = WeakKeyDictionary()


def wrap_add_request(
    stock: Callable[..., None], scheduler: api.Scheduler, request: api.Request
) -> None:
    if request.num_tokens == 1 and scheduler.num_spec_tokens and is_selected(scheduler.vllm_config):
        _unanswered.setdefault(scheduler, []).append(request)
    stock(scheduler, request)


def wrap_schedule(
    stock: Callable[..., object], scheduler: api.Scheduler, *args: object, **kwargs: object
) -> object:
    """Dynamic speculation turns the padding off, so it is on for this call, at a fixed length."""
    if requests := _unanswered.get(scheduler):
        requests[:] = [x for x in requests if x.num_tokens == 1 and not x.is_finished()]
    if not requests or scheduler.dynamic_sd_lookup is not None:
        return stock(scheduler, *args, **kwargs)
    scheduler.dynamic_sd_lookup = [scheduler.num_spec_tokens] * (len(scheduler.requests) + 1)
    try:
        return stock(scheduler, *args, **kwargs)
    finally:
        scheduler.dynamic_sd_lookup = None
