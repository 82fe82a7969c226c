"""vLLM's own Mamba-2 models get our layer, and defer."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from engine_configs import NEMOTRON, make_config, make_mamba, mtp, save_config
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu.model_states import init_model_state

from ebbtide.vllm import deferral, startup
from ebbtide.vllm.log_plan import LogPlan
from ebbtide.vllm.mamba_layer import EbbtideMambaMixer2

pytestmark = pytest.mark.usefixtures("single_rank")
LOG = LogPlan(rows=8, capacity=16, nbytes=1024)
UNDEFERRED = {"additional_config": {"ebbtide": {"deferred_state": False}}}
MODELS = {
    "Mamba2ForCausalLM": lambda: transformers.Mamba2Config(num_hidden_layers=2),
    "FalconH1ForCausalLM": lambda: transformers.FalconH1Config(
        num_hidden_layers=2, mamba_n_heads=16, mamba_d_head=64
    ),
    "GraniteMoeHybridForCausalLM": lambda: transformers.GraniteMoeHybridConfig(
        num_hidden_layers=3, layer_types=["mamba", "attention", "mamba"], num_local_experts=0
    ),
}


@pytest.fixture
def start(as_on_a_gpu):
    """Builds a model. Gives its layers' types, the log's size or why none, and the table."""

    def run(model=NEMOTRON, **options):
        config = make_config(model, attention_backend="ebbtide", dtype="bfloat16", **options)
        as_on_a_gpu(startup.choose_layers, config)
        with set_current_vllm_config(config):
            with torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
                built = initialize_model(config)
            state = init_model_state(config, built, None, torch.device("cpu"))
        runner = SimpleNamespace(model_state=state)
        report = deferral.entry_bytes_or_why_not(
            SimpleNamespace(vllm_config=config, model_runner=runner)
        )
        layers = startup.recurrent_layers(config).values()
        startup.tell_layers(config, report if isinstance(report, str) else LOG)
        parts = {part.name: part for part in as_on_a_gpu(startup.parts, config)}
        return [type(layer) for layer in layers], report, parts

    return run


@pytest.mark.parametrize("architecture", MODELS)
def test_each_family_of_models(architecture, start, tmp_path):
    kinds, report, parts = start(save_config(tmp_path, MODELS[architecture](), architecture))
    assert kinds == [EbbtideMambaMixer2] * 2
    assert isinstance(report, int), report
    assert parts[startup.MAMBA_PART].served_by == "ebbtide"
    assert parts["Mamba-2 prefill"].served_by == "vLLM"


@pytest.mark.parametrize("speculation", [None, mtp()], ids=["decode", "mtp"])
def test_nemotron(speculation, start):
    kinds, report, parts = start(speculative_config=speculation)
    assert kinds == [EbbtideMambaMixer2] * 4
    assert isinstance(report, int), report
    assert list(parts)[:3] == [startup.MAMBA_PART, startup.DEFERRAL_PART, "Mamba-2 prefill"]


def test_the_part_can_be_switched_off(start):
    kinds, report, parts = start(additional_config={"ebbtide": {"mamba_decode": False}})
    assert kinds == [MambaMixer2] * 4
    assert report == "MambaMixer2 runs on vLLM's kernels"
    assert parts[startup.MAMBA_PART].why_not_ours == "switched off by mamba_decode"


def test_replayssm_keeps_vllms_kernels(start):
    _, report, parts = start(use_replayssm=True)
    assert "runs on vLLM's kernels" in report
    assert "--use-replayssm" in parts[startup.MAMBA_PART].why_not_ours


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"hf_overrides": {"mamba_head_dim": 24}}, "head size 24"),
        ({"hf_overrides": {"conv_kernel": 5}}, "conv width 5"),
        ({"hf_overrides": {"mamba_hidden_act": "gelu"}}, "activation is gelu"),
        ({"speculative_config": mtp(16)}, "16 draft tokens"),
    ],
)
def test_what_cannot_defer_is_still_served(options, reason, start):
    _, report, parts = start(**{"speculative_config": mtp()} | options)
    assert reason in report
    assert parts[startup.MAMBA_PART].served_by == "ebbtide"


def test_undeferred_decode_keeps_vllms_kernels(start):
    _, _, parts = start(**UNDEFERRED)
    assert parts[startup.MAMBA_PART].served_by == "vLLM"
    assert parts[startup.MAMBA_PART].why_not_ours.endswith("switched off by deferred_state")


def test_undeferred_decode_is_served_to_round_stochastically(start):
    rounding = {"mamba_ssm_cache_dtype": "float16", "enable_mamba_cache_stochastic_rounding": True}
    _, _, parts = start(**UNDEFERRED, **rounding)
    assert parts[startup.MAMBA_PART].served_by == "ebbtide"


def test_an_unselected_engine_in_the_same_process_gets_vllms_layer(start, as_on_a_gpu):
    start()
    config = make_config(NEMOTRON)
    as_on_a_gpu(startup.choose_layers, config)
    assert type(make_mamba(MambaMixer2, config)) is MambaMixer2
