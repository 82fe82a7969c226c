"""Decides, as SGLang builds a GDN or KDA backend, which of its work ebbtide takes."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.linear.utils import bound_linear_attn_backends
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.runtime_context import get_exec

from ebbtide.engines.common.rules import why_no_chunks, why_no_steps, why_not_fused
from ebbtide.engines.common.self_check import why_not_on
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import delta_decode, logger, verify_log
from ebbtide.engines.sglang.delta_backend import (
    Choice,
    EbbtideGDNBackend,
    EbbtideKDABackend,
    heads_of,
)
from ebbtide.engines.sglang.selection import current_named_kernels, current_settings

CHOICE = "ebbtide_choice"  # the attribute of a backend, ours or not
BACKENDS = {GDNAttnBackend: ("GDN", EbbtideGDNBackend), KDAAttnBackend: ("KDA", EbbtideKDABackend)}


def creating(create: Callable[..., Any], runner: Any, stock_class: type) -> Any:
    settings, layers = current_settings(), _layers(runner.model)
    if not settings or stock_class not in BACKENDS or not layers:
        return create(runner, stock_class)
    label, our_class = BACKENDS[stock_class]
    choice = _choose(label, layers, runner, settings)
    if choice.why_stock:
        backend = create(runner, stock_class)
        setattr(backend, CHOICE, choice)
        return backend
    for layer in layers:
        delta_decode.adopt(layer)
    backend = our_class(runner, choice)
    pool, heads = backend.state_pool, [heads_of(layer.attn) for layer in layers]
    why_no_log = choice.why_stock_verify or verify_log.why_off(runner, pool, heads, settings)
    if not why_no_log:
        verify_log.LoggedCache.take_over(pool, heads[0].key_heads, backend.has_channel_gate)
    setattr(backend, CHOICE, choice._replace(why_no_log=why_no_log))
    return backend


def _layers(model: torch.nn.Module) -> list[Any]:
    """The modules that hold the projections and the norm around a recurrence."""
    return [
        module
        for module in model.modules()
        if any(isinstance(child, RadixLinearAttention) for child in module.children())
    ]


def _choose(label: str, layers: list[Any], runner: Any, settings: Settings) -> Choice:
    family = label.lower()
    why_stock = (
        settings.why_off(f"{family}_decode")
        or _why_not_this_launch()
        or next(filter(None, (_why_unfit(layer, runner) for layer in layers)), None)
        or why_not_on(torch.device(runner.device), "delta", logger)
    )
    why_stock_prefill = (
        why_stock or settings.why_off(f"{family}_prefill") or _why_stock_prefill(layers, runner)
    )
    return Choice(label, why_stock, why_stock or _why_stock_verify(label), why_stock_prefill)


def _why_not_this_launch() -> str | None:
    options, chosen = get_exec(), bound_linear_attn_backends()
    if options.deterministic.enable_deterministic_inference:
        return "deterministic inference is on"
    if options.mamba.enable_linear_replayssm or options.mamba.enable_linear_replayssm_spec:
        return "ReplaySSM has its own state layout"
    named = current_named_kernels()  # we replace those, and the table says so
    for phase in ("decode", "verify"):
        if phase not in named and not getattr(chosen, phase).is_triton():
            return f"SGLang chose {getattr(chosen, phase).value} for the linear attention's {phase}"
    return None


def _why_unfit(layer: Any, runner: Any) -> str | None:
    if problem := delta_decode.why_unknown(layer):
        return problem
    core = layer.attn
    return why_no_steps(core.head_k_dim, core.head_v_dim, (runner.dtype,)) or why_not_fused(
        core.conv_weights.shape[1], core.activation, drafts=0
    )


def _why_stock_verify(label: str) -> str | None:
    if problem := verify_log.why_no_chains():
        return problem
    if label == "KDA" and envs.SGLANG_OPT_FUSED_KDA_VERIFY.get():
        return "SGLANG_OPT_FUSED_KDA_VERIFY is set"
    return None


def _why_stock_prefill(layers: list[Any], runner: Any) -> str | None:
    if named := get_exec().mamba.linear_attn_prefill_backend:
        return f"--linear-attn-prefill-backend is {named}"
    if (named := get_exec().mamba.linear_attn_backend) != "triton":
        return f"--linear-attn-backend is {named}"
    if get_exec().features.enable_mis:
        return "multi-item scoring is on"
    reasons = (why_no_chunks(runner.dtype, x.attn.head_k_dim, x.attn.head_v_dim) for x in layers)
    return next(filter(None, reasons), None)
