"""Ends each step in the log as early as vLLM allows, before anything else can read its pages.

The model states are imported only in a worker, since vLLM's may initialise CUDA.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ebbtide.engines.vllm import api, versions
from ebbtide.engines.vllm.selection import is_selected


def wrap_sample(
    stock: Callable[..., tuple[object, Tensor, Tensor]],
    runner: api.GPUModelRunner,
    *args: object,
    **kwargs: object,
) -> tuple[object, Tensor, Tensor]:
    """vLLM's own hook for states comes after it has sent the output, and let connectors save."""
    from ebbtide.engines.vllm.state_log.model_state import DeferringModelState

    output, accepted, rejected = stock(runner, *args, **kwargs)
    if isinstance(runner.model_state, DeferringModelState):
        runner.model_state.end_step(accepted)
    return output, accepted, rejected


def wrap_execute(
    stock: Callable[..., object], runner: api.GPUModelRunner, *args: object, **kwargs: object
) -> object:
    from ebbtide.engines.vllm.state_log.early_stage import EarlyStageModelState

    output = stock(runner, *args, **kwargs)
    if isinstance(runner.model_state, EarlyStageModelState):
        runner.model_state.end_forward()
    return output


def wrap_should_schedule(stock: Callable[..., bool], scheduler: api.Scheduler) -> bool:
    """Keeps a pipeline full, even of empty steps, while its drafts may end a cached block.

    An early stage applies a step's result a fixed number of steps later. Were the request to finish
    in fewer, the stage would drop that result, and the prefix cache would hold an unwritten block.
    """
    config = scheduler.vllm_config
    caches_stages = scheduler.use_pp and config.cache_config.enable_prefix_caching
    is_ours = caches_stages and scheduler.has_mamba_layers and is_selected(config)
    if not (is_ours and versions.verified_drafts(config)):
        return stock(scheduler)
    scheduler.skip_idle_steps = False
    # A paused scheduler has no requests to schedule, but may still have some in flight.
    return stock(scheduler) or any(request.num_in_flight_tokens for request in scheduler.running)
