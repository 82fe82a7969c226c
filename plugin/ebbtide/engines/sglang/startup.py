"""In a scheduler: says what serves each part, once the model's backends are built."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable

import torch

from ebbtide.engines.common.layers import MAMBA, Family
from ebbtide.engines.common.metrics import Origin, publish_table
from ebbtide.engines.common.rules import NO_KERNEL, FallbackReasons
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import (
    ALL_STEPS,
    REPLACES,
    Part,
    deferral_part,
    log_table,
    part_of,
    recurrent_parts,
    require,
)
from ebbtide.engines.sglang import api, budget, logger
from ebbtide.engines.sglang.attention import choice
from ebbtide.engines.sglang.layers import delta_choice, mamba, mamba_prefill, mamba_step
from ebbtide.engines.sglang.layers.families import class_name
from ebbtide.engines.sglang.selection import current_named_kernels, current_settings
from ebbtide.engines.sglang.state_log import deferral

ENGINE = "SGLang"
FUSED_DECODE_DETAIL = REPLACES.format("SGLang's fused decode, where that would run")
# The attribute of a backend with Mamba-2 layers that says why its log and prefill aren't ours.
MAMBA_REASONS = "ebbtide_mamba_fallback_reasons"


def wrap_hybrid_backend(
    stock: Callable[..., object], runner: api.ModelRunner, full_attention: object
) -> object:
    """SGLang joins a model's attention and recurrent backends here, so both exist after it."""
    backend = stock(runner, full_attention)
    if (settings := current_settings()) and not runner.is_draft_worker:
        if mamba.mixers_of(runner):
            linear = getattr(backend, "linear_attn_backend", None)
            log = mamba_step.adopt(runner, linear, settings)
            _record_mamba(backend, log, mamba_prefill.adopt(runner, linear, settings))
        table = parts(runner, backend, settings)
        budget.require_log(runner, table)
        report(table, settings)
    return backend


def wrap_build_backends(
    stock: Callable[..., api.AttentionBackends], *, model_runner: api.ModelRunner
) -> api.AttentionBackends:
    """Reports on a model of Mamba layers alone, which has no hybrid backend."""
    backends, settings = stock(model_runner=model_runner), current_settings()
    backend = backends.attn_backend
    if settings and not model_runner.is_draft_worker and isinstance(backend, api.Mamba2AttnBackend):
        if mamba.mixers_of(model_runner):
            log = "the model has no attention layers"
            _record_mamba(backend, log, mamba_prefill.adopt(model_runner, backend, settings))
        report(parts(model_runner, backend, settings), settings)
    return backends


def _record_mamba(backend: object, log: str | None, prefill: str | None) -> None:
    setattr(backend, MAMBA_REASONS, {"log": log, "prefill": prefill})


def report(table: Counter[Part], settings: Settings) -> None:
    log_table(logger, table)
    required = settings.require
    if api.get_parallel().pp_size > 1:  # a part that this stage lacks may be another's
        required = tuple(x for x in required if any(part.switch == x for part in table))
    require(required, table)
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # which --enable-metrics sets
        model, parallel = str(api.get_serving().served_model_name), api.get_parallel()
        publish_table(Origin(model, parallel.dp_rank or 0, parallel.pp_rank), table)


def parts(runner: api.ModelRunner, backend: object, settings: Settings) -> Counter[Part]:
    """What serves each part of the runner's model, and in how many layers."""
    modules = runner.model.modules()  # of which an MLA layer has several for its attention
    layers = {x.layer_id if isinstance(x, api.RadixAttention) else x: x for x in modules}.values()
    return Counter(part for layer in layers for part in _parts_of(layer, runner, backend, settings))


def _parts_of(
    layer: object, runner: api.ModelRunner, backend: object, settings: Settings
) -> list[Part]:
    if isinstance(layer, api.RadixAttention):
        full = getattr(backend, "full_attn_backend", backend)
        return [
            part_of(ENGINE, "attention", choice.SWITCH, *choice.describe(full, layer, settings))
        ]
    if isinstance(layer, api.MambaMixer2):
        reasons = mamba.fallback_reasons_of(layer, runner, settings, torch.device(runner.device))
        reasons = reasons._replace(**getattr(backend, MAMBA_REASONS))
        detail = mamba.step_detail(not reasons.log and not deferral.lasting_obstacle())
        return _recurrent_parts(MAMBA, reasons, {ALL_STEPS: detail}, settings)
    if class_name(layer) == mamba.MAMBA1_MIXER and isinstance(backend, api.Mamba2AttnBackend):
        states = backend.state_pool.mamba_cache.temporal
        reasons = mamba.mamba1_fallback_reasons(states, runner, settings)
        return _recurrent_parts(mamba.MAMBA1, reasons, {"decode": mamba.step_detail()}, settings)
    if isinstance(layer, api.RadixLinearAttention):
        return _delta_parts(getattr(backend, "linear_attn_backend", None), settings)
    return []


def _delta_parts(backend: object, settings: Settings) -> list[Part]:
    decision: delta_choice.Decision | None = getattr(backend, delta_choice.DECISION, None)
    if decision is None:
        no_log = "the linear attention runs on SGLang's kernels"
        return [
            Part("linear attention", ENGINE, NO_KERNEL),
            deferral_part(settings.fallback_reason("deferred_state") or no_log),
        ]
    phases = ("decode", "verify") if api.get_spec().speculative_algorithm else ("decode",)
    named = current_named_kernels() | dict.fromkeys(decision.flashinfer_phases, "FlashInfer")
    steps = {phase: REPLACES.format(named[phase]) if phase in named else "" for phase in phases}
    if least := getattr(backend, "least_decodes", 0):
        steps["decode"] += f" from {least} requests"
    if decision.has_fused_decode:
        steps["decode"] = "; ".join(filter(None, (steps["decode"], FUSED_DECODE_DETAIL)))
    return _recurrent_parts(decision.family, decision.reasons, steps, settings)


def _recurrent_parts(
    family: Family, reasons: FallbackReasons, steps: dict[str, str], settings: Settings
) -> list[Part]:
    """Deferral that the user switched off is reported as that, so that the table doesn't warn."""
    reasons = reasons._replace(log=settings.fallback_reason("deferred_state") or reasons.log)
    reasons = reasons._replace(split=reasons.split or deferral.split_obstacle())
    return recurrent_parts(ENGINE, family, reasons, steps, deferral.detail())
