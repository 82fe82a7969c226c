"""vLLM's flags for stochastic rounding, on a machine where its own kernel can't round."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from engine_configs import FLAG, NEMOTRON, QWEN, make_config, make_gdn, make_mamba, mtp
from toy_engine import Row, ToyEngine
from toy_mamba import make_layer
from vllm.config import AttentionConfig, MambaConfig, replace
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.engine.core import EngineCore

from ebbtide.engines.vllm import rounding
from ebbtide.engines.vllm.layers import mamba as mamba_layer
from ebbtide.engines.vllm.layers.gdn import EbbtideGatedDeltaNet

pytestmark = pytest.mark.usefixtures("single_rank", "half_states")
ROUNDING = {"enable_mamba_cache_stochastic_rounding": True, "mamba_ssm_cache_dtype": "float16"}
REFUSAL = "Stochastic rounding for Mamba cache (is only supported|with triton backend)"


@pytest.fixture(autouse=True)
def _not_blackwell(monkeypatch):
    monkeypatch.setattr(current_platform, "is_device_capability_family", lambda *a: False)


def engine_for(config):
    worker = SimpleNamespace(vllm_config=config)
    return SimpleNamespace(model_executor=SimpleNamespace(collective_rpc=lambda f: [f(worker)]))


@pytest.mark.parametrize("named", ["by the flag", "for a kind", "for the drafter"])
def test_the_check_is_lifted_wherever_ebbtide_is_named(named):
    load_general_plugins()
    options = {
        "by the flag": FLAG,
        "for a kind": {"attention_config": AttentionConfig(backend_per_kind={"mamba": "ebbtide"})},
        "for the drafter": {"speculative_config": mtp(**FLAG)},
    }
    config = make_config(NEMOTRON, **ROUNDING, **options[named])
    # Workers unpickle the config, and a drafter's is a changed copy.
    assert replace(pickle.loads(pickle.dumps(config))).mamba_config.enable_stochastic_rounding
    make_mamba(mamba_layer.EbbtideMambaMixer2, config)
    rounding.check(engine_for(config), config)


def test_the_check_stays_for_an_engine_without_ebbtide():
    make_config(NEMOTRON, **ROUNDING, **FLAG)
    with pytest.raises(ValueError, match=REFUSAL):
        make_config(NEMOTRON, **ROUNDING)
    with pytest.raises(ValueError, match=REFUSAL):
        MambaConfig(enable_stochastic_rounding=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mamba_ssm_cache_dtype": "float32"}, "requires the SSM cache to be float16"),
        ({"mamba_ssu_algorithm": "simple"}, "only supported with the FlashInfer backend"),
    ],
)
def test_vllms_other_checks_stay(options, message):
    with pytest.raises(ValueError, match=message):
        make_config(NEMOTRON, **ROUNDING | options, **FLAG)


@pytest.mark.parametrize("reason", ["switched off by mamba_decode", "state size 512", "Delta"])
def test_a_layer_that_we_do_not_round_is_refused_before_it_runs(reason):
    extra = {"ebbtide": {"mamba_decode": "switched off" not in reason}}
    model = QWEN if reason == "Delta" else NEMOTRON
    config = make_config(model, additional_config=extra, **ROUNDING, **FLAG)
    if model == QWEN:
        make_gdn(EbbtideGatedDeltaNet, config)
    elif "state size" in reason:
        make_mamba(mamba_layer.EbbtideMambaMixer2, config, ssm_state_size=512)
    else:
        make_mamba(MambaMixer2, config)
    with pytest.raises(ValueError, match=f"ebbtide can't round .*{reason}.*{REFUSAL}"):
        EngineCore._initialize_kv_caches(engine_for(config), config)


@pytest.mark.usefixtures("mamba_kernels")
@pytest.mark.parametrize(("given", "rounds"), [(0, 10), (5, 5)])
def test_each_update_gets_a_new_seed(given, rounds, monkeypatch):
    options = {"mamba_cache_philox_rounds": given, "enable_prefix_caching": False}
    config = make_config(NEMOTRON, dtype="float32", **options, **ROUNDING, **FLAG)
    engine, calls = ToyEngine(config, make_layer(config, "mixer")), []
    op = mamba_layer.selective_state_update
    monkeypatch.setattr(
        mamba_layer, "selective_state_update", lambda *a, **k: (calls.append(k), op(*a, **k))
    )
    for tokens in (3, 1, 1):
        engine.run([Row(0, tokens)])
    assert engine.layer.kv_cache[1].dtype == torch.float16
    assert [call["philox_rounds"] for call in calls] == [rounds, rounds]
    assert calls[0]["rand_seed"] != calls[1]["rand_seed"]
