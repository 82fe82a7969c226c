"""The classes of vLLM's recurrent layers that we replace, and the family of each."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from ebbtide.engines.common.layers import GDN, KDA, MAMBA, Family
from ebbtide.engines.common.rules import FallbackReasons, all_with_engine
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.vllm import api, selection
from ebbtide.engines.vllm.layers.served import ServedLayer


class LayerClass(NamedTuple):
    family: Family
    stock_name: str  # among the names that api.py declares
    replacement: str  # imported only with its model, since that takes time and may initialise CUDA

    def load(self) -> type:
        layer: type = pkgutil.resolve_name(f"{__package__}.{self.replacement}")
        return layer


LAYER_CLASSES = (
    LayerClass(GDN, "QwenGatedDeltaNetAttention", "gdn:EbbtideGatedDeltaNet"),
    LayerClass(GDN, "OlmoHybridGatedDeltaNetAttention", "olmo:EbbtideOlmoGatedDeltaNet"),
    LayerClass(KDA, "KimiGatedDeltaNetAttention", "kimi_linear:EbbtideKimiDeltaAttention"),
    LayerClass(KDA, "KimiK3DeltaAttention", "kimi_k3:EbbtideKimiK3DeltaAttention"),
    LayerClass(KDA, "Glm5NextLinearAttention", "glm:EbbtideGlmLinearAttention"),
    LayerClass(KDA, "BailingMoeV3KimiDeltaAttention", "ling:EbbtideLingDeltaAttention"),
    LayerClass(MAMBA, "MambaMixer2", "mamba:EbbtideMambaMixer2"),
)

# The classes to replace in the model that this process builds next, by vLLM's name.
chosen: dict[str, LayerClass] = {}


def choose_layers(config: api.VllmConfig) -> None:
    """One process can start several engines, each with its own choice."""
    chosen.clear()
    settings = selection.settings_of(config)
    for layer_class in LAYER_CLASSES:
        if settings and not selection.fallback_reason(settings, layer_class.family.step_switch):
            chosen[layer_class.stock_name] = layer_class


def wrap_new_layer(
    stock: Callable[..., object], kind: type, /, *args: object, **kwargs: object
) -> object:
    """vLLM's registry of replacements takes classes, which would import every model up front."""
    name = kind.__name__
    if name in chosen and name not in api.op_registry_oot:  # another plugin's layer stays
        ours = chosen[name].load()
        kind = ours if issubclass(ours, kind) else kind
    return stock(kind, *args, **kwargs)


def family_of(layer: object) -> Family | None:
    bases = {base.__name__ for base in type(layer).__mro__}
    return next((x.family for x in LAYER_CLASSES if x.stock_name in bases), None)


def fallback_reasons_of(layer: object, settings: Settings) -> FallbackReasons:
    """For any recurrent layer of a built model, whether or not its class is ours."""
    if isinstance(layer, ServedLayer):
        return layer.fallback_reasons
    kind, family = type(layer), family_of(layer)
    if family is None:
        return all_with_engine(f"{kind.__name__} runs on vLLM's kernels")
    return all_with_engine(
        selection.fallback_reason(settings, family.step_switch)
        or f"the layer is {kind.__module__}.{kind.__name__}"
    )


def recurrent_layers(config: api.VllmConfig) -> dict[str, api.MambaBase]:
    """Every layer that keeps a state, even if that is only a conv's history."""
    layers = config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if isinstance(layer, api.MambaBase)}
