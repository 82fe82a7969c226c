"""Decides, as SGLang builds a GDN or KDA backend, which of its work ebbtide takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ebbtide.engines.common import rules
from ebbtide.engines.common.layers import GDN, KDA, Family, RecurrentLayer
from ebbtide.engines.common.rules import FallbackReasons
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import api, logger
from ebbtide.engines.sglang.layers import delta
from ebbtide.engines.sglang.layers.families import (
    DELTA_LAYERS,
    LayerClass,
    class_name,
    heads_of,
    pool_dtypes_of,
)
from ebbtide.engines.sglang.selection import current_named_kernels, current_settings
from ebbtide.engines.sglang.state_log import deferral

DECISION = "ebbtide_decision"  # the attribute of a backend, ours or not
ROUNDS_BETA = "gdn_round_beta_to_input_dtype"  # an optional key of a model's config
KEEPS_VERIFY = "SGLang chose FlashInfer, and without a log ours saves no bytes"
BACKENDS: dict[type, type[delta.DeltaBackend]] = {
    api.GDNAttnBackend: delta.EbbtideGDNBackend,
    api.KDAAttnBackend: delta.EbbtideKDABackend,
}


class Decision(NamedTuple):
    family: Family
    reasons: FallbackReasons
    has_fused_decode: bool  # in SGLang, for some of the layers
    flashinfer_phases: list[str]  # those for which SGLang itself chose FlashInfer


def wrap_create_backend(
    stock: Callable[..., object], runner: api.ModelRunner, stock_class: type
) -> object:
    settings, layers = current_settings(), _layers(runner.model)
    if not settings or stock_class not in BACKENDS or not layers:
        return stock(runner, stock_class)
    our_class = BACKENDS[stock_class]
    family = our_class.family
    device = torch.device(runner.device)
    reasons = rules.merge(_fallback_reasons(x, family, runner, settings, device) for x in layers)
    phases = _flashinfer_phases()
    if reasons.step:
        backend = stock(runner, stock_class)
    else:
        for layer in layers:
            delta.adopt(layer)
        # What a verify runs on if it gets no log.
        unlogged = reasons.verify or (KEEPS_VERIFY if "verify" in phases else None)
        backend = ours = our_class(runner, reasons._replace(verify=unlogged), "decode" in phases)
        described = [_describe(layer.attn, family, runner) for layer in layers]
        log = reasons.log or deferral.adopt(runner, ours.state_pool, described, settings)
        reasons = reasons._replace(verify=unlogged if log else None, log=log)
    classes = filter(None, (DELTA_LAYERS.get(class_name(layer)) for layer in layers))
    has_fused_decode = any(x.has_fused_decode for x in classes)
    setattr(backend, DECISION, Decision(family, reasons, has_fused_decode, phases))
    return backend


def loggable_layers(
    runner: api.ModelRunner, settings: Settings, device: torch.device, family: Family
) -> list[RecurrentLayer]:
    """The runner's GDN or KDA layers, if our deferred step can serve them all."""
    layers = _layers(runner.model)
    if any(_fallback_reasons(x, family, runner, settings, device).log for x in layers):
        return []
    return [_describe(layer.attn, family, runner) for layer in layers]


def _chosen_kernels() -> dict[str, api.LinearAttnKernelBackend]:
    """SGLang's own choices for the steps. We replace a kernel that the user named, and say so."""
    chosen, named = api.bound_linear_attn_backends(), current_named_kernels()
    kernels = {"decode": chosen.decode, "verify": chosen.verify}
    return {phase: kernel for phase, kernel in kernels.items() if phase not in named}


def _flashinfer_phases() -> list[str]:
    return [phase for phase, kernel in _chosen_kernels().items() if kernel.is_flashinfer()]


def _layers(model: torch.nn.Module) -> list[Any]:
    """The modules that hold the projections and the norm around a recurrence."""
    return [
        module
        for module in model.modules()
        if any(isinstance(child, api.RadixLinearAttention) for child in module.children())
    ]


def _describe(
    core: api.RadixLinearAttention, family: Family, runner: api.ModelRunner
) -> RecurrentLayer:
    """It has no drafts, since a verify that is too long for the log leaves the conv to SGLang."""
    return RecurrentLayer(
        family=family,
        heads=heads_of(core),
        dtype=runner.dtype,
        pool_dtypes=pool_dtypes_of(runner),
        conv_width=core.conv_weights.shape[1],
        conv_activation=core.activation,
    )


def _fallback_reasons(
    layer: Any, family: Family, runner: api.ModelRunner, settings: Settings, device: torch.device
) -> FallbackReasons:
    if (name := class_name(layer)) not in DELTA_LAYERS:
        switched_off = settings.fallback_reason(family.step_switch)
        return rules.all_with_engine(switched_off or f"the layer is {name}")
    layer_class = DELTA_LAYERS[name]
    step = _step_obstacle(layer_class) or _rounding_obstacle(family, runner)
    from_engine = FallbackReasons(step, _verify_obstacle(family), _prefill_obstacle(layer_class))
    described = _describe(layer.attn, family, runner)
    return rules.fallback_reasons(described, settings, from_engine, device, logger)


def _step_obstacle(layer_class: LayerClass) -> str | None:
    options = api.get_exec()
    if options.deterministic.enable_deterministic_inference:
        return "deterministic inference is on"
    if options.mamba.enable_linear_replayssm or options.mamba.enable_linear_replayssm_spec:
        return "ReplaySSM has its own state layout"
    if layer_class.has_megakernel and options.kernel.enable_nvidia_megakernel:
        return "the megakernel runs the model's steps"
    for phase, kernel in _chosen_kernels().items():
        if not (kernel.is_triton() or kernel.is_flashinfer()):  # which share our state's layout
            return f"SGLang chose {kernel.value} for the linear attention's {phase}"
    return None


def _rounding_obstacle(family: Family, runner: api.ModelRunner) -> str | None:
    """Our steps keep beta in fp32, which is another function than such a model asks for."""
    is_rounded = family == GDN and getattr(runner.model_config.hf_config, ROUNDS_BETA, False)
    return f"the model's config sets {ROUNDS_BETA}" if is_rounded else None


def _verify_obstacle(family: Family) -> str | None:
    if problem := deferral.draft_shape_obstacle():
        return problem
    if family == KDA and api.envs.SGLANG_OPT_FUSED_KDA_VERIFY.get():
        return "SGLANG_OPT_FUSED_KDA_VERIFY is set"
    return None


def _prefill_obstacle(layer_class: LayerClass) -> str | None:
    options = api.get_exec()
    if named := options.mamba.linear_attn_prefill_backend:
        return f"--linear-attn-prefill-backend is {named}"
    if (named := options.mamba.linear_attn_backend) != "triton":
        return f"--linear-attn-backend is {named}"
    is_eager = api.check_cuda_graph_backend(api.Phase.PREFILL, api.Backend.DISABLED)
    if layer_class.keeps_prefill_graph and not is_eager:
        return "it is in SGLang's prefill graph, which --disable-prefill-cuda-graph turns off"
    return "multi-item scoring is on" if options.features.enable_mis else None
