"""Keeps a decode row that has no drafts ahead of the prompts in its batch.

vLLM sorts a prompt that is as long as a verify before such a row, and Mamba-2 takes every row after
a prompt for a prefill. A prefill doesn't know how many drafts the row's last step accepted.
"""

from __future__ import annotations

from collections.abc import Callable

from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.selection import is_selected


def wrap_gather_batch(
    stock: Callable[..., object],
    runner: api.GPUModelRunner,
    work: api.SchedulerOutput,
    *args: object,
    **kwargs: object,
) -> object:
    """vLLM sorts rows of `decode_query_len` tokens first, so that is 1 for this call."""
    if not (
        1 in work.num_scheduled_tokens.values()
        and isinstance(runner.model_state, api.MambaHybridModelState)
        and is_selected(runner.vllm_config)
    ):
        return stock(runner, work, *args, **kwargs)
    verify_length, runner.decode_query_len = runner.decode_query_len, 1
    try:
        return stock(runner, work, *args, **kwargs)
    finally:
        runner.decode_query_len = verify_length
