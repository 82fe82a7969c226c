"""The classes of vLLM's recurrent layers that we replace, and the family of each."""

from __future__ import annotations

import pkgutil
from typing import NamedTuple

import torch

from ebbtide.engines.common.layers import GDN, KDA, MAMBA, Family
from ebbtide.engines.common.rules import FallbackReasons, all_with_engine
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.vllm import api, selection
from ebbtide.engines.vllm.layers.served import ServedLayer


class LayerClass(NamedTuple):
    family: Family
    stock_name: str  # among the names that api.py declares
    replacement: str  # imported only in a worker, since vLLM's layers may initialise CUDA

    def load(self) -> type:
        layer: type = pkgutil.resolve_name(f"{__package__}.{self.replacement}")
        return layer


LAYER_CLASSES = (
    LayerClass(GDN, "QwenGatedDeltaNetAttention", "gdn:EbbtideGatedDeltaNet"),
    LayerClass(KDA, "KimiGatedDeltaNetAttention", "kda:EbbtideKimiDeltaAttention"),
    LayerClass(MAMBA, "MambaMixer2", "mamba:EbbtideMambaMixer2"),
)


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
    layers = config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if isinstance(layer, api.MambaBase)}


def log_entry_bytes(config: api.VllmConfig) -> int:
    """What one token takes in the log of all this worker's layers, which must have one shape."""
    ours = [x for x in recurrent_layers(config).values() if isinstance(x, ServedLayer)]
    return ours[0].allocate_log(len(ours), 1, 1, torch.device("meta")).nbytes if ours else 0
