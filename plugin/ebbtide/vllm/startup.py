"""In a worker: swaps our layers in before the model is built, and logs what serves each part."""

import sys
from collections import Counter
from typing import Any

from ebbtide.adapters.table import DEFERRAL_PART, NO_KERNEL, SHORT_PREFILLS, Part, log_table
from ebbtide.settings import Settings
from ebbtide.vllm import attention_choice, contract, logger
from ebbtide.vllm.families import FAMILIES, GDN, MAMBA, family_of
from ebbtide.vllm.log_plan import LogPlan
from ebbtide.vllm.selection import settings_of
from ebbtide.vllm.wrapping import surround

GDN_PART, MAMBA_PART = GDN.step_part, MAMBA.step_part
# The attribute of a cache config, and then of each layer, that holds a LogPlan or why none.
DECISION = "_ebbtide_log"


def choose_layers(config: Any) -> None:
    settings = settings_of(config)
    if settings is None and not any(family.module in sys.modules for family in FAMILIES):
        return

    from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

    for family in FAMILIES:
        name = family.stock_class
        # One process can start several engines, each with its own choice.
        if getattr(op_registry_oot.get(name), "__module__", None) == family.module:
            del op_registry_oot[name]
        if settings and not family.why_off(settings) and name not in op_registry_oot:
            PluggableLayer.register_oot(family.load(), name=name)

    if settings and not attention_choice.why_all_stock(settings):
        from vllm.model_executor.layers.attention import Attention

        surround(Attention, "__init__", attention_choice.choosing)


def recurrent_layers(config: Any) -> dict[str, Any]:
    layers = config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if hasattr(layer, "mamba_type")}


def finish(worker: Any, kv_cache_configs: list[Any]) -> None:
    """Runs before the worker allocates its cache."""
    config = worker.vllm_config
    if settings_of(config) is None:
        return
    decision = getattr(kv_cache_configs[worker.global_rank], DECISION, None) or (
        contract.VLLM.why_missing(contract.PLANNING_NAMES)
        or "the engine core has not loaded ebbtide"
    )
    if isinstance(decision, LogPlan):
        from ebbtide.vllm.model_state import DeferringModelState

        DeferringModelState.adopt(worker.model_runner.model_state, decision)
    tell_layers(config, decision)
    log_table(logger, parts(config))


def tell_layers(config: Any, decision: LogPlan | str) -> None:
    for layer in recurrent_layers(config).values():
        setattr(layer, DECISION, decision)
        if isinstance(decision, str) and getattr(layer, "needs_deferral", False):
            layer.why_stock = f"only deferred writes would be faster, and they are off: {decision}"


def parts(config: Any) -> Counter[Part]:
    """What serves each part of the built model, and in how many layers. Empty if unselected."""
    settings = settings_of(config)
    if settings is None:
        return Counter()
    layers = config.compilation_config.static_forward_context.values()
    return Counter(part for layer in layers for part in _parts_of(layer, settings))


def _parts_of(layer: Any, settings: Settings) -> list[Part]:
    if not hasattr(layer, "get_attn_backend"):
        return []
    family = family_of(layer)
    if family is None:
        return [_other_part(layer, settings)]

    why_stock = family.why_stock(layer, settings)
    why_not = (why_stock or layer.why_stock_prefill) if family.has_prefill else NO_KERNEL
    prefill = Part(family.prefill_part, "vLLM" if why_not else "ebbtide", why_not or "")
    if why_stock:
        return [Part(family.step_part, "vLLM", why_stock), prefill]
    rounds = family is MAMBA and layer.mamba_config.enable_stochastic_rounding
    steps = Part(family.step_part, "ebbtide", detail="stochastic rounding" if rounds else "")
    return [steps, _deferral(getattr(layer, DECISION)), prefill]


def _other_part(layer: Any, settings: Settings) -> Part:
    name, why_stock = type(layer).__name__, NO_KERNEL
    if not hasattr(layer, "mamba_type"):
        name = attention_choice.PART
        unconsidered = attention_choice.why_all_stock(settings) or NO_KERNEL
        why_stock = getattr(layer, attention_choice.WHY_STOCK, unconsidered)
    if why_stock is None:
        short = "" if layer.impl.serves_short_prefill else SHORT_PREFILLS.format("vLLM")
        return Part(name, "ebbtide", detail=short)
    return Part(name, f"vLLM ({layer.get_attn_backend().get_name()})", why_stock)


def _deferral(decision: LogPlan | str) -> Part:
    if isinstance(decision, str):
        return Part(DEFERRAL_PART, "off", decision)
    size = f"{decision.capacity} tokens for each of {decision.rows} requests"
    return Part(DEFERRAL_PART, "ebbtide", detail=f"{size}, {decision.nbytes / 2**20:,.0f} MiB")
