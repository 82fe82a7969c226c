"""The kinds of vLLM layer that we replace."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from ebbtide.settings import Settings
from ebbtide.vllm import contract


def why_off(settings: Settings, switch: str, names: Mapping[str, str]) -> str | None:
    """Why no layer can have the part with this switch, which relies on `names`."""
    from vllm.platforms import current_platform

    if problem := settings.why_off(switch):
        return problem
    if not settings.allow_untested_engine and (untested := contract.VLLM.why_untested()):
        return untested
    if not current_platform.is_cuda():
        return "the kernels need an NVIDIA GPU"
    return contract.VLLM.why_missing(names)


class Family(NamedTuple):
    label: str
    switch: str  # its field of `Settings`
    stock_class: str
    module: str  # imported only once vLLM is known to have `names`
    our_class: str
    names: Mapping[str, str]
    has_prefill: bool = True

    @property
    def step_part(self) -> str:
        return f"{self.label} decode and verify"

    @property
    def prefill_part(self) -> str:
        return f"{self.label} prefill"

    def load(self) -> type:
        layer: type = getattr(importlib.import_module(self.module), self.our_class)
        return layer

    def why_off(self, settings: Settings) -> str | None:
        return why_off(settings, self.switch, self.names)

    def why_stock(self, layer: Any, settings: Settings) -> str | None:
        """Why a built layer of this family runs on vLLM's kernels."""
        kind = type(layer)
        if kind.__module__ == self.module:
            return layer.why_stock
        return self.why_off(settings) or f"the layer is {kind.__module__}.{kind.__name__}"


GDN = Family(
    label="GDN",
    switch="gdn_decode",
    stock_class="QwenGatedDeltaNetAttention",
    module="ebbtide.vllm.gdn_layer",
    our_class="EbbtideGatedDeltaNet",
    names=contract.GDN_NAMES,
)
KDA = Family(
    label="KDA",
    switch="kda_decode",
    stock_class="KimiGatedDeltaNetAttention",
    module="ebbtide.vllm.kda_layer",
    our_class="EbbtideKimiDeltaAttention",
    names=contract.KDA_NAMES,
)
MAMBA = Family(
    label="Mamba-2",
    switch="mamba_decode",
    stock_class="MambaMixer2",
    module="ebbtide.vllm.mamba_layer",
    our_class="EbbtideMambaMixer2",
    names=contract.MAMBA_NAMES,
    has_prefill=False,
)
FAMILIES = (GDN, KDA, MAMBA)


def family_of(layer: Any) -> Family | None:
    bases = {base.__name__ for base in type(layer).__mro__}
    return next((family for family in FAMILIES if family.stock_class in bases), None)
