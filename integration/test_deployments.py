"""Deferred writes beside what large deployments add: offloading, ranks, adapters and new weights.

The limits come from stock's usual errors on these models: a mean of 0.01, and at most 0.15.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import checkpoints
import untrained
import workloads
from checkpoints import NEMOTRON, QWEN
from ebbtide.parity import models
from servers import FLAG, assert_likely, complete, serving
from servers import SMALL as SMALL_SERVER
from test_deferred import EVENTS, NGRAM, SMALL, figures
from test_parity import on_hopper
from workloads import in_child, speculation, text_for

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MTP = speculation("mtp")
REQUIRED = '--additional-config={"ebbtide": {"require": ["deferred_state"]}}'
# Steps run in CUDA graphs, but nothing waits for torch.compile or for unused samplers.
QUICK = ["-cc.mode=0", "-cc.cudagraph_mode=FULL_DECODE_ONLY"]
QUICK += ['--kernel-config={"enable_jit_warmup": false}']
ONE_GPU = ["--worker-cls=one_gpu.Worker", "--distributed-executor-backend=mp"]
ONE_GPU += ["--disable-custom-all-reduce"]
WARM_UP = '--kernel-config={"enable_jit_warmup": true}'  # which takes steps of its own
UNCACHED = "--no-enable-prefix-caching"
MODELS = {"qwen3_5": lambda folder: QWEN, "nemotron_h": lambda folder: NEMOTRON}
MODELS["kimi_linear"] = untrained.kimi_linear


@pytest.fixture(autouse=True)
def _without_kimis_kernel_for_several_gpus(monkeypatch):
    monkeypatch.setenv("VLLM_KIMI_K3_GEMM_AR", "0")


def check(model, options, names, reference=None, **fields):
    options = [SMALL, REQUIRED, *QUICK, *options]
    job = workloads.Job(options, names.split(), text_for(model), model=str(model), **fields)
    records = in_child(workloads.run, job)
    exact = models.load(str(reference or model), torch.float32)
    for name, record in records.items():
        errors = figures(exact, record)
        print(name, errors, dict(record.seen))
        assert errors["mean"] < 0.02, name
        assert errors["max"] < 0.5, name
        for event, least in EVENTS.get(name, {}).items():
            assert record.seen[event] >= least, (name, event)
    assert all(record.seen["workers with entries"] for record in records.values())
    assert all(bool(x.seen["workers with split states"]) == on_hopper() for x in records.values())
    return records


OFFLOADING = ["--kv-offloading-size=1"]
OFFLOADING += ['--kv-transfer-config={"kv_connector_extra_config": {"offload_prompt_only": false}}']


@pytest.mark.parametrize(
    ("model", "options"),
    [("qwen3_5", []), ("qwen3_5", [MTP]), ("nemotron_h", [MTP]), ("kimi_linear", [])],
    ids=["qwen3_5", "qwen3_5-mtp", "nemotron_h-mtp", "kimi_linear"],
)
def test_offloading(model, options, tmp_path):
    check(MODELS[model](tmp_path), [*OFFLOADING, *options], "offloading arrivals")


# The model, its layers in each stage, and other options.
PIPELINES = {
    "qwen3_5-mtp": ("qwen3_5", "2,2", [MTP, WARM_UP]),
    "qwen3_5-mtp-three-stages": ("qwen3_5", "1,1,2", [MTP]),
    "qwen3_5-attention-alone": ("qwen3_5", "3,1", []),
    "nemotron_h-mtp": ("nemotron_h", "4,5", [MTP]),
    "nemotron_h-uncached": ("nemotron_h", "4,5", [UNCACHED]),
    "kimi_linear-ngram": ("kimi_linear", None, [NGRAM]),
}


@pytest.mark.parametrize("scenario", PIPELINES)
def test_a_pipeline(scenario, tmp_path, monkeypatch):
    model, layers, options = PIPELINES[scenario]
    if layers:
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", layers)
    stages = f"--pipeline-parallel-size={len(layers.split(',')) if layers else 2}"
    names = "arrivals" if UNCACHED in options else "boundaries last_steps arrivals"
    check(MODELS[model](tmp_path), [*ONE_GPU, stages, *options], names)


@pytest.mark.parametrize("model", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
def test_tensor_parallel_ranks(model):
    options = [*ONE_GPU, "--tensor-parallel-size=2", "-cc.cudagraph_mode=NONE", MTP]
    check(model, options, "boundaries")


def test_data_parallel_ranks_and_their_dummy_batches(tmp_path):
    """With experts, a rank that has no request runs dummy batches beside the other's steps."""
    model, log = checkpoints.qwen3_next(tmp_path), tmp_path / "log"
    options = [FLAG, REQUIRED, *SMALL_SERVER, *ONE_GPU, "--data-parallel-size=2", MTP]
    options += ["--enforce-eager", "--moe-backend=triton"]
    text = text_for(model)
    prompts = [text[start : start + 40] for start in range(0, 600, 100)]
    with serving(log, "vllm.entrypoints.cli.main", "serve", model, *options) as call:
        answers = [complete(call, prompt) for prompt in prompts[:2]]
        with ThreadPoolExecutor() as pool:
            answers += pool.map(lambda prompt: complete(call, prompt), prompts[2:])
        metrics = call("/metrics").read().decode()
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_likely(model, prompt, *answer)
    for rank in (0, 1):
        assert re.search(rf'^ebbtide:log_tokens{{engine="{rank}".*}} 16', metrics, re.MULTILINE)
        generated = rf'^vllm:generation_tokens_total{{engine="{rank}".*}} [1-9]'
        assert re.search(generated, metrics, re.MULTILINE)


def test_a_lora_adapter_on_the_recurrent_layers(tmp_path):
    adapter, merged = checkpoints.lora(tmp_path)
    options = ["--enable-lora", "--max-lora-rank=8"]
    records = check(QWEN, options, "boundaries", merged, adapter=str(adapter))
    base = models.load(str(QWEN), torch.float32)
    records["boundaries"].pages.clear()
    assert figures(base, records["boundaries"])["mean"] > 0.1


def test_seven_drafts_from_dflash(tmp_path):
    """An untrained drafter would be rejected, so its drafts are accepted at random."""
    drafter = {
        "model": str(untrained.dflash(tmp_path)),
        "draft_load_config": {"load_format": "dummy"},
    }
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 4}
    records = check(
        QWEN, [speculation("dflash", 7, **drafter, **synthetic)], "arrivals long_answers"
    )
    assert sum(records["long_answers"].seen[f"steps of {n}"] for n in range(4, 9)) > 100


@pytest.mark.parametrize("model", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
def test_new_weights_after_a_level_2_sleep(model, tmp_path):
    before = checkpoints.disturbed(model, tmp_path)
    check(before, ["--enable-sleep-mode", MTP], "new_weights", model, new_weights=str(model))
