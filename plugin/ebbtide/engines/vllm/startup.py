"""In a worker: tells the layers what the engine core decided, and says what serves each part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from ebbtide.engines.common.rules import NO_KERNEL
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import ALL_STEPS, Part, deferral_part, log_table, recurrent_parts
from ebbtide.engines.vllm import api, logger, runner_states
from ebbtide.engines.vllm.attention import choice
from ebbtide.engines.vllm.layers.families import fallback_reasons_of, family_of, recurrent_layers
from ebbtide.engines.vllm.layers.served import ServedLayer
from ebbtide.engines.vllm.selection import is_selected, settings_of
from ebbtide.engines.vllm.state_log import sharing
from ebbtide.engines.vllm.state_log.plan import LogPlan

# The attribute of every recurrent layer, ours or not, that holds a LogPlan or why there is none.
DECISION = "ebbtide_deferral"


def wrap_compile_factors(
    stock: Callable[..., dict[str, object]], config: api.VllmConfig, *args: object, **kwargs: object
) -> dict[str, object]:
    """Adds the layers whose traced code is ours to the compile cache's key.

    The config alone doesn't decide that: the GPU, the self-check and other plugins do too.
    """
    factors = stock(config, *args, **kwargs)
    if not is_selected(config):
        return factors
    layers = config.compilation_config.static_forward_context
    return factors | {"ebbtide_traced": [name for name in layers if _changes_trace(layers[name])]}


def _changes_trace(layer: object) -> bool:
    return layer.changes_trace if isinstance(layer, ServedLayer) else choice.is_ours(layer)


def allow_a_stage_without_states(worker: api.Worker) -> None:
    """With prefix caching, vLLM refuses a pipeline stage that has no state to copy."""
    state = worker.model_runner.model_state
    if isinstance(state, api.MambaHybridModelState) and not recurrent_layers(worker.vllm_config):
        state.prefix_caching = False


def finish(worker: api.Worker, decision: LogPlan | str) -> Counter[Part]:
    """Runs once the cache is planned, before it is allocated. Gives the worker's table."""
    if isinstance(decision, LogPlan) and sharing.logged_layers(worker.vllm_config):
        from ebbtide.engines.vllm.state_log.early_stage import EarlyStageModelState
        from ebbtide.engines.vllm.state_log.model_state import DeferringModelState

        decision = decision.sized(sharing.log_row_bytes(worker.vllm_config))
        samples = worker.model_runner.is_last_pp_rank
        kind = DeferringModelState if samples else EarlyStageModelState
        kind.adopt(worker.model_runner.model_state, decision)
    tell_layers(worker.vllm_config, decision)
    for layer in recurrent_layers(worker.vllm_config).values():
        if isinstance(layer, ServedLayer):
            layer.is_bypassed = runner_states.has_specialized_steps(worker.model_runner.model_state)
    table = parts(worker.vllm_config)
    log_table(logger, table, may_serve_nothing=isinstance(decision, LogPlan))
    return table


def tell_layers(config: api.VllmConfig, decision: LogPlan | str) -> None:
    settings = settings_of(config) or Settings()
    unlogged = sharing.unlogged_layers(config) if isinstance(decision, LogPlan) else {}
    for name, layer in recurrent_layers(config).items():
        own = sharing.unlogged_reason(layer, settings) if name in unlogged else decision
        setattr(layer, DECISION, own)
        if isinstance(layer, ServedLayer):
            layer.follow_decision(own)


def parts(config: api.VllmConfig) -> Counter[Part]:
    """What serves each part of the built model, and in how many layers. Empty if unselected."""
    settings = settings_of(config)
    if settings is None:
        return Counter()
    layers = config.compilation_config.static_forward_context.values()
    return Counter(part for layer in layers for part in _parts_of(layer, settings))


def _parts_of(layer: object, settings: Settings) -> list[Part]:
    if not isinstance(layer, api.AttentionLayerBase):
        return []
    if not isinstance(layer, api.MambaBase):
        return [choice.describe(layer, settings)]
    decision = getattr(layer, DECISION)
    undeferred_reason = decision if isinstance(decision, str) else None
    log_detail = "" if undeferred_reason else _log_detail(decision)
    family = family_of(layer)
    if family is None:
        served_by = f"vLLM ({layer.get_attn_backend().get_name()})"
        part = Part(type(layer).__name__, served_by, NO_KERNEL)
        has_nothing_to_defer = sharing.needs_one_block(layer)
        return [part] if has_nothing_to_defer else [part, deferral_part(undeferred_reason)]
    reasons = fallback_reasons_of(layer, settings)._replace(log=undeferred_reason)
    return recurrent_parts("vLLM", family, reasons, {ALL_STEPS: _step_detail(layer)}, log_detail)


def _step_detail(layer: object) -> str:
    if not isinstance(layer, ServedLayer):
        return ""
    return runner_states.SPECIALIZED_STEPS if layer.is_bypassed else layer.step_detail()


def _log_detail(plan: LogPlan) -> str:
    size = f"{plan.capacity} tokens for each of {plan.rows} requests"
    return f"{size}, {plan.nbytes / 2**20:,.0f} MiB"
