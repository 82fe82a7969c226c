"""In a worker: swaps our layers in before the model is built, and logs what serves each part."""

import logging
import sys
from collections import Counter
from typing import Any, NamedTuple

from ebbtide import __version__
from ebbtide.settings import Settings
from ebbtide.vllm import contract, logger
from ebbtide.vllm.selection import settings_of

GDN_LAYER = "QwenGatedDeltaNetAttention"
GDN_PART = "GDN decode and verify"
_GDN_MODULE = "ebbtide.vllm.gdn_layer"


class Part(NamedTuple):
    name: str
    served_by: str
    why_not_ours: str = ""


def choose_layers(config: Any) -> None:
    settings = settings_of(config)
    if settings is None and _GDN_MODULE not in sys.modules:
        return

    from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

    # One process can start several engines, each with its own choice.
    if getattr(op_registry_oot.get(GDN_LAYER), "__module__", None) == _GDN_MODULE:
        del op_registry_oot[GDN_LAYER]
    if settings and not why_no_gdn_layer(settings) and GDN_LAYER not in op_registry_oot:
        from ebbtide.vllm.gdn_layer import EbbtideGatedDeltaNet

        PluggableLayer.register_oot(EbbtideGatedDeltaNet, name=GDN_LAYER)


def why_no_gdn_layer(settings: Settings) -> str | None:
    from vllm.platforms import current_platform

    if not settings.gdn_decode:
        return "switched off by gdn_decode"
    if not settings.allow_untested_engine and (untested := contract.why_untested()):
        return untested
    if not current_platform.is_cuda():
        return "the kernels need an NVIDIA GPU"
    return contract.why_missing(contract.GDN_NAMES)


def parts(config: Any) -> Counter[Part]:
    """What serves each part of the built model, and in how many layers. Empty if unselected."""
    settings = settings_of(config)
    if settings is None:
        return Counter()
    why_stock = why_no_gdn_layer(settings)
    layers = config.compilation_config.static_forward_context.values()
    return Counter(part for layer in layers for part in _parts_of(layer, why_stock))


def log(config: Any) -> None:
    table = parts(config)
    if not table:
        return
    rows = [("part", "layers", "served by", "")]
    rows += [(part.name, str(n), part.served_by, part.why_not_ours) for part, n in table.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    level = logging.INFO if any(p.served_by == "ebbtide" for p in table) else logging.WARNING
    logger.log(level, "ebbtide %s\n  %s", __version__, "\n  ".join(lines))


def _parts_of(layer: Any, why_stock: str | None) -> list[Part]:
    if not hasattr(layer, "get_attn_backend"):
        return []
    kind = type(layer)
    if all(base.__name__ != GDN_LAYER for base in kind.__mro__):
        backend = layer.get_attn_backend()
        name = kind.__name__ if hasattr(layer, "mamba_type") else "attention"
        return [Part(name, f"vLLM ({backend.get_name()})", "ebbtide has no kernel for it")]

    if kind.__module__ == _GDN_MODULE:
        why_stock = layer.why_stock
    else:
        why_stock = why_stock or f"the layer is {kind.__module__}.{kind.__name__}"
    return [
        Part(GDN_PART, "vLLM", why_stock) if why_stock else Part(GDN_PART, "ebbtide"),
        Part("GDN prefill", "vLLM", "ebbtide has no kernel for it"),
    ]
