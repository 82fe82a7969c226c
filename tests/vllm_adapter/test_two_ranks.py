"""Two tensor-parallel ranks load a layer's weights, and their outputs add up to the whole's."""

from types import SimpleNamespace

import pytest
import torch
import toy_gdn
import toy_kda
import toy_mamba
from engine_configs import KIMI, NEMOTRON, QWEN, make_config, ngram
from toy_engine import Row, ToyEngine
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from ebbtide.engines.vllm.layers.kimi_linear import EbbtideKimiDeltaAttention

pytestmark = pytest.mark.usefixtures("single_rank", "any_prefill", "mamba_kernels")

TOYS = {QWEN: toy_gdn, KIMI: toy_kda, NEMOTRON: toy_mamba}
# The rows of the weights that a Kimi checkpoint keeps apart.
KDA_PARTS = {
    "in_proj_qkvgfab.weight": lambda layer: layer.in_proj_qkvgfab.output_sizes,
    "conv1d.weight": lambda layer: layer.projection_size,
}
VERIFIES = [Row(0, 4, accepts=3), Row(0, 4, accepts=1), Row(0, 4, accepts=4)]


def load(layer, whole):
    """Through vLLM's loaders, as from a checkpoint."""
    for name, weight in layer.named_parameters():
        value = whole.get_parameter(name).data
        loader = getattr(weight, "weight_loader", default_weight_loader)
        if isinstance(layer, EbbtideKimiDeltaAttention) and name in KDA_PARTS:
            for part, rows in enumerate(value.split(KDA_PARTS[name](whole))):
                loader(weight, rows, part)
        else:
            loader(weight, (-value).log() if name == "A" else value)


@pytest.mark.parametrize(
    ("model", "whole_gates"),
    [(QWEN, False), (QWEN, True), (KIMI, False), (NEMOTRON, False)],
    ids=["gdn", "gdn-with-every-ranks-gates", "kda", "mamba"],
)
def test_two_ranks_make_the_whole_layer(model, whole_gates, monkeypatch):
    monkeypatch.setattr(toy_gdn.EbbtideGatedDeltaNet, "maybe_disable_tp", lambda *_: whole_gates)
    toy, config = TOYS[model], make_config(model, dtype="float32", speculative_config=ngram())
    whole = toy.make_layer(config, "whole.0")
    config.parallel_config.tensor_parallel_size = 2
    outputs = []
    for rank in range(2):
        group = SimpleNamespace(world_size=2, rank_in_group=rank)
        monkeypatch.setattr(parallel_state, "_TP", group)
        layer = toy.make_layer(config, f"rank{rank}.0")
        assert (layer.fallback_reasons.step, 2 * layer.heads.value_heads) == (
            None,
            whole.heads.value_heads,
        )
        load(layer, whole)
        engine = ToyEngine(config, toy_kda.ready(layer))
        torch.manual_seed(0)
        for row in (Row(0, 20), *VERIFIES):
            engine.run([row])
        outputs.append(torch.stack(engine.histories[0].outputs))
    monkeypatch.undo()
    with torch.no_grad():
        exact = toy.exact_outputs(whole, torch.stack(engine.histories[0].inputs))
    assert (sum(outputs) - exact).norm() < 1e-3 * exact.norm()
