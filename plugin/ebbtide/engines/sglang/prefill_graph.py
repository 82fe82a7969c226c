"""Keeps Mamba-2 layers out of SGLang's prefill graph.

A graph would replay the slots and lengths of the batch that it captured. Nemotron-H breaks the
graph around its mixers, but Falcon-H1 doesn't, and gets one because all its layers have attention.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ebbtide.engines.sglang import api


def wrap_graph_layers(
    stock: Callable[..., api.AttentionAndMoeLayers], runner: api.ModelRunner, layer_model: nn.Module
) -> api.AttentionAndMoeLayers:
    """SGLang lists the layers at which the graph breaks, and captures none if they are too few."""
    found = stock(runner, layer_model)
    breaks = found.attention_layers
    outside = {x for layer in breaks if isinstance(layer, nn.Module) for x in layer.modules()}
    if any(isinstance(x, api.MambaMixer2) and x not in outside for x in layer_model.modules()):
        breaks[:] = [None] * len(breaks)
    return found
