"""No Mamba-2 layer is captured in a prefill graph."""

import pytest
from launches import FLAG, start_scheduler
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import nn


def mixer():
    """Only its class matters here."""
    empty = nn.Module()
    empty.__class__ = MambaMixer2
    return empty


def attention():
    return RadixAttention(2, 64, 1.0, 1, 0)


LAYERS = {
    "falcon_h1": lambda: {"attn": attention(), "mamba": mixer()},
    "nemotron_h": lambda: {"mixer": mixer(), "_forward_mamba": print},
    "transformer": lambda: {"attn": attention()},
}


@pytest.mark.parametrize("kind", LAYERS)
def test_only_a_model_that_breaks_the_graph_at_its_mixers_keeps_it(kind):
    start_scheduler(*FLAG)
    model, layer = nn.Module(), nn.Module()
    for name, value in LAYERS[kind]().items():
        setattr(layer, name, value)
    model.layers = nn.ModuleList([layer])
    (graph_break,) = ModelRunner.get_cuda_graph_layers(None, model).attention_layers
    assert (graph_break is None) == (kind == "falcon_h1")
