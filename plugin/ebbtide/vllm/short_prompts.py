"""Keeps placeholder drafts out of the state of a prompt that has one token.

vLLM pads such a prompt to the length of a verify, and then runs all of it as a prefill, which can't
take the padding back.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from ebbtide.vllm.selection import settings_of
from ebbtide.vllm.wrapping import surround

UNANSWERED = "_ebbtide_short_prompts"  # the attribute of a scheduler


def note(scheduler: Any, request: Any) -> None:
    """Precedes `add_request`. Scheduling is left alone until the first such prompt."""
    if request.num_tokens > 1 or not settings_of(scheduler.vllm_config):
        return
    if hasattr(scheduler, "dynamic_sd_lookup") and scheduler.num_spec_tokens:
        vars(scheduler).setdefault(UNANSWERED, []).append(request)
        surround(Scheduler, "schedule", _unpadded)


@contextmanager
def _unpadded(scheduler: Any, *args: object, **kwargs: object) -> Iterator[None]:
    """vLLM pads nothing while a table picks the number of drafts, so it gets a constant one."""
    requests, table = getattr(scheduler, UNANSWERED, []), scheduler.dynamic_sd_lookup
    requests[:] = [x for x in requests if x.num_tokens == 1 and not x.is_finished()]
    if requests and table is None:
        scheduler.dynamic_sd_lookup = [scheduler.num_spec_tokens] * (len(scheduler.requests) + 1)
    try:
        yield
    finally:
        scheduler.dynamic_sd_lookup = table
