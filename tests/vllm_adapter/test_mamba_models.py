"""vLLM's own Mamba-2 models get our layer, and defer."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from engine_configs import NEMOTRON, make_config, make_mamba, mtp, save_config
from releases import since_0_36
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.config.mamba import MambaBackendEnum
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu.model_states import init_model_state

from ebbtide.engines.common.table import DEFERRAL_PART
from ebbtide.engines.vllm import startup
from ebbtide.engines.vllm.layers.families import choose_layers, recurrent_layers
from ebbtide.engines.vllm.layers.mamba import EbbtideMambaMixer2
from ebbtide.engines.vllm.state_log import deferral
from ebbtide.engines.vllm.state_log.plan import LogPlan, RowBytes

MAMBA_STEPS, MAMBA_PREFILL = "Mamba-2 decode and verify", "Mamba-2 prefill"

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
        as_on_a_gpu(choose_layers, config)
        with set_current_vllm_config(config):
            with torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
                built = initialize_model(config)
            state = init_model_state(config, built, None, torch.device("cpu"))
        runner = SimpleNamespace(model_state=state)
        report = deferral.row_bytes_or_reason(
            SimpleNamespace(vllm_config=config, model_runner=runner)
        )
        layers = recurrent_layers(config).values()
        startup.tell_layers(config, report if isinstance(report, str) else LOG)
        parts = {part.name: part for part in as_on_a_gpu(startup.parts, config)}
        return [type(layer) for layer in layers], report, parts

    return run


@pytest.mark.parametrize("architecture", MODELS)
def test_each_family_of_models(architecture, start, tmp_path):
    kinds, report, parts = start(save_config(tmp_path, MODELS[architecture](), architecture))
    assert kinds == [EbbtideMambaMixer2] * 2
    assert isinstance(report, RowBytes), report
    assert parts[MAMBA_STEPS].served_by == "ebbtide"
    assert parts[MAMBA_PREFILL].served_by == "ebbtide"


@pytest.mark.parametrize("speculation", [None, mtp()], ids=["decode", "mtp"])
def test_nemotron(speculation, start):
    kinds, report, parts = start(speculative_config=speculation)
    assert kinds == [EbbtideMambaMixer2] * 4
    assert isinstance(report, RowBytes), report
    assert list(parts)[:3] == [MAMBA_STEPS, DEFERRAL_PART, MAMBA_PREFILL]


def test_the_part_can_be_switched_off(start):
    kinds, report, parts = start(additional_config={"ebbtide": {"mamba_decode": False}})
    assert kinds == [MambaMixer2] * 4
    assert report == "switched off by mamba_decode"
    assert parts[MAMBA_STEPS].fallback_reason == "switched off by mamba_decode"


def test_replayssm_keeps_vllms_kernels(start):
    _, report, parts = start(use_replayssm=True)
    assert "--use-replayssm" in report
    assert "--use-replayssm" in parts[MAMBA_STEPS].fallback_reason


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
    assert parts[MAMBA_STEPS].served_by == "ebbtide"


def test_undeferred_decode_keeps_vllms_kernels(start):
    _, _, parts = start(**UNDEFERRED)
    assert parts[MAMBA_STEPS].served_by == "vLLM"
    assert parts[MAMBA_STEPS].fallback_reason.endswith("switched off by deferred_state")
    assert parts[MAMBA_PREFILL].served_by == "ebbtide"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"additional_config": {"ebbtide": {"mamba_prefill": False}}}, "by mamba_prefill"),
        ({"hf_overrides": {"mamba_head_dim": 24}}, "head size 24"),
        ({"hf_overrides": {"conv_kernel": 5}}, "conv width 5"),
    ],
)
def test_prompts_can_stay_with_vllm(options, reason, start):
    _, _, parts = start(speculative_config=mtp(), **options)
    assert reason in parts[MAMBA_PREFILL].fallback_reason
    assert parts[MAMBA_STEPS].served_by == "ebbtide"


def test_a_named_prefill_kernel_is_kept():
    config = make_config(NEMOTRON, attention_backend="ebbtide", dtype="bfloat16")
    config.mamba_config.prefill_backend = MambaBackendEnum.FLASHINFER  # refused before Blackwell
    sizes = {"num_heads": 4, "head_dim": 64, "intermediate_size": 256, "ssm_state_size": 128}
    reasons = make_mamba(EbbtideMambaMixer2, config, **sizes).fallback_reasons
    assert (reasons.step, reasons.prefill) == (None, "--mamba-prefill-backend is flashinfer")


def test_undeferred_decode_is_served_to_round_stochastically(start):
    rounding = {"mamba_ssm_cache_dtype": "float16", "enable_mamba_cache_stochastic_rounding": True}
    _, _, parts = start(**UNDEFERRED, **rounding)
    assert parts[MAMBA_STEPS].served_by == "ebbtide"


def test_a_named_kernel_is_replaced_and_the_table_says_so(start):
    steps = start(mamba_backend="flashinfer")[2][MAMBA_STEPS]
    assert (steps.served_by, steps.detail) == ("ebbtide", "replaces --mamba-backend flashinfer")


@since_0_36
def test_a_prefill_server_that_verifies_no_drafts_keeps_vllms_decode(start):
    """That holds without deferral, which this connector rules out."""
    both_ways = {"kv_connector_extra_config": {"bidirectional_kv_xfer": True}}
    producer = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_producer", **both_ways)
    for skips, served_by in ((False, "ebbtide"), (True, "vLLM")):
        drafts = mtp(prefill_skip_draft_verification=skips)
        _, _, parts = start(speculative_config=drafts, kv_transfer_config=producer)
        assert parts[MAMBA_STEPS].served_by == served_by


def test_an_unselected_engine_in_the_same_process_gets_vllms_layer(start, as_on_a_gpu):
    start()
    config = make_config(NEMOTRON)
    as_on_a_gpu(choose_layers, config)
    assert type(make_mamba(MambaMixer2, config)) is MambaMixer2
