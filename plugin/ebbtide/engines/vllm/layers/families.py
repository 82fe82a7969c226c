"""The kinds of vLLM layer that we replace."""

from __future__ import annotations

import pkgutil
from typing import NamedTuple

from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import NO_KERNEL, Part, part_of
from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.layers.served import ServedLayer
from ebbtide.engines.vllm.selection import why_off


class Family(NamedTuple):
    label: str
    stock_class: str  # among the declared names
    our_class: str  # imported only in a worker, since vLLM's layers may initialise CUDA
    switch: str
    prefill_switch: str | None  # None if we have no prefill for it

    @property
    def step_part(self) -> str:
        return f"{self.label} decode and verify"

    def load(self) -> type:
        layer: type = pkgutil.resolve_name(f"{__package__}.{self.our_class}")
        return layer

    def why_stock(self, layer: object, settings: Settings) -> str | None:
        """Why a built layer of this family runs on vLLM's kernels."""
        if isinstance(layer, ServedLayer):
            return layer.why_stock
        kind = type(layer)
        return why_off(settings, self.switch) or f"the layer is {kind.__module__}.{kind.__name__}"

    def describe(self, layer: object, settings: Settings) -> tuple[Part, Part]:
        """A built layer's rows of the start-up table, for its steps and its prefill."""
        why_stock = why_stock_prefill = self.why_stock(layer, settings)
        detail = ""
        if isinstance(layer, ServedLayer) and not why_stock:
            why_stock_prefill, detail = layer.why_stock_prefill, layer.describe_steps()
        if not self.prefill_switch:
            why_stock_prefill = NO_KERNEL
        return (
            part_of("vLLM", self.step_part, self.switch, why_stock, detail),
            part_of("vLLM", f"{self.label} prefill", self.prefill_switch, why_stock_prefill),
        )


GDN = Family(
    "GDN", "QwenGatedDeltaNetAttention", "gdn:EbbtideGatedDeltaNet", "gdn_decode", "gdn_prefill"
)
KDA = Family(
    "KDA",
    "KimiGatedDeltaNetAttention",
    "kda:EbbtideKimiDeltaAttention",
    "kda_decode",
    "kda_prefill",
)
MAMBA = Family("Mamba-2", "MambaMixer2", "mamba:EbbtideMambaMixer2", "mamba_decode", None)
FAMILIES = (GDN, KDA, MAMBA)


def family_of(layer: object) -> Family | None:
    bases = {base.__name__ for base in type(layer).__mro__}
    return next((family for family in FAMILIES if family.stock_class in bases), None)


def recurrent_layers(config: api.VllmConfig) -> dict[str, api.MambaBase]:
    layers = config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if isinstance(layer, api.MambaBase)}
