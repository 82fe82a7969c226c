"""Deferred writes beside layers that keep states of their own."""

import pytest
import torch
import torch.nn.functional as F
import toy_worker
from test_bookkeeping import check_random_histories, cross_a_boundary_and_return
from toy_core import BLOCK, LONGEST, Engine, small_config
from toy_engine import DEVICE
from toy_model import ToyModel
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_copy_spec
from vllm.models.qwen4_exp.nvidia.ple_layer import Qwen4ExpPLELayer
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from ebbtide.engines.vllm import startup
from ebbtide.engines.vllm.state_log import copies

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("toy_cache")]
TAPS, DILATION = 3, 2


class WithAnUnloggedLayer(ToyModel):
    """Its first layer writes a state for each draft, as vLLM's own layers do."""

    def make_layers(self):
        unlogged, logged = super().make_layers()
        unlogged.fallback_reasons = unlogged.fallback_reasons._replace(log="it has no log")
        unlogged.follow_decision = lambda decision: None  # so that Mamba-2 stays on our kernels
        return [logged, unlogged]


class PleConv(Qwen4ExpPLELayer):
    """Qwen4Exp's PLE layer with only its conv, which is all that has a state."""

    def __init__(self, config, prefix):
        torch.nn.Module.__init__(self)
        self.model_config, self.cache_config = config.model_config, config.cache_config
        self.prefix, self.num_spec_tokens = prefix, config.num_speculative_tokens
        self.hc_hidden_size = width = config.model_config.get_hidden_size()
        self.short_conv_dilation, self.conv_state_len = DILATION, (TAPS - 1) * DILATION
        self._checkpoint_exporter = MambaPrefillCheckpointExporter(state_len=self.conv_state_len)
        self.conv1d = torch.nn.Conv1d(
            width, width, TAPS, 1, 0, DILATION, width, False, device=DEVICE
        )
        config.compilation_config.static_forward_context[prefix] = self

    def forward(self, hidden):
        self._short_conv(hidden, out := torch.zeros_like(hidden), None)
        return out


class WithPle(ToyModel):
    def make_layers(self):
        config, layer = self.config, self.family.make_layer(self.config, "layers.0.mixer")
        with set_current_vllm_config(config):
            page = layer.get_kv_cache_config(config).spec.page_size_bytes
        config.cache_config.mamba_page_size_padded = page
        return [layer, PleConv(config, "layers.0.ple")]

    def exact_layer(self, layer, hidden):
        if not isinstance(layer, PleConv):
            return super().exact_layer(layer, hidden)
        return F.silu(layer.conv1d(F.pad(hidden.T, (layer.conv_state_len, 0)))).T

    def get_mamba_state_copy_funcs(self, kinds):
        conv_only = {MambaAttentionBackendEnum.SHORT_CONV: (get_conv_copy_spec,)}
        return super().get_mamba_state_copy_funcs(kinds) | conv_only

    def adjust_builder(self, builder):
        if builder.layer_names == [self.layers[0].prefix]:
            super().adjust_builder(builder)


@pytest.fixture
def use(monkeypatch):
    toy_worker.use_numpy_kernels(monkeypatch)
    return lambda model: monkeypatch.setattr(toy_worker, "ToyModel", model)


def draft_blocks(engine):
    return engine.worker.cache.kv_cache_groups[0].manager_config.params.num_speculative_blocks


def cross_boundaries(engine, accepted):
    for prompt in range(2 * BLOCK - 5, 2 * BLOCK):
        cross_a_boundary_and_return(engine, prompt, accepted, 3)
    assert engine.seen["hits"] == 5


@pytest.mark.usefixtures("mamba_kernels")
@pytest.mark.parametrize(
    "setup", ["gdn-verify-async", "mamba-verify", "kda-verify-async-pipeline2"]
)
def test_an_unlogged_layer_keeps_vllms_copies(setup, use):
    use(WithAnUnloggedLayer)
    assert draft_blocks(Engine(small_config(setup))) == 3
    check_random_histories(setup, examples=3)


@pytest.mark.parametrize("accepted", [1, 3])
def test_an_unlogged_layer_meets_every_boundary(accepted, use):
    use(WithAnUnloggedLayer)
    cross_boundaries(Engine(small_config("gdn-verify")), accepted)


def test_an_unlogged_layer_is_wrong_with_our_copies(use, monkeypatch):
    use(WithAnUnloggedLayer)
    monkeypatch.setattr(copies, "split_off", lambda *_: None)
    with pytest.raises(AssertionError, match="a wrong state"):
        cross_boundaries(Engine(small_config("gdn-verify")), 3)


@pytest.mark.parametrize("setup", ["gdn-verify", "gdn-decode", "gdn-verify-uncached"])
def test_qwen4exps_conv_costs_neither_deferral_nor_capacity(setup, use):
    use(WithPle)
    engine = Engine(small_config(setup))
    assert engine.worker.log is not None
    assert draft_blocks(engine) == 0
    assert [x.name for x in startup.parts(engine.config) if x.served_by != "ebbtide"] == ["PleConv"]
    cross_a_boundary_and_return(engine, 2 * BLOCK - 3, 3, 3)
    assert engine.seen["hits"] == ("uncached" not in setup)


def test_qwen4exps_conv_runs_to_the_end_of_its_block_table(use):
    use(WithPle)
    engine = Engine(small_config("gdn-verify"), blocks=64)
    request = engine.add(engine.worker.random_text(LONGEST - 7), 7)
    engine.finish()
    assert request.num_tokens == LONGEST
