"""Whole models in SGLang, with and without ebbtide."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import checkpoints
import untrained
from checkpoints import NEMOTRON, QWEN
from ebbtide.bench.engine.records import Figure
from ebbtide.parity import models
from ebbtide.parity.records import Sample
from servers import FLAG, assert_likely, serving
from test_parity import CHUNK_KERNEL, check_report, check_split, kernels, on_hopper
from workloads import text_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang"),
]

# Fixed cache sizes let several small engines share a GPU.
SMALL = ["--max-total-tokens=200000", "--max-mamba-cache-size=640"]
SMALL += ["--sampling-backend=pytorch", "--grammar-backend=none"]  # these four start it sooner
SMALL += ["--moe-runner-backend=triton", "--disable-flashinfer-autotune"]
MTP = ["--speculative-algorithm=NEXTN", "--speculative-num-steps=3"]
MTP += ["--speculative-eagle-topk=1", "--speculative-num-draft-tokens=4"]
TREE = [*MTP, "--speculative-eagle-topk=2", "--attention-backend=triton"]
FP8 = ["--kv-cache-dtype=fp8_e4m3"]
OPTIONS = {
    "plain": [],
    "mtp": MTP,
    "undeferred": [],
    "retracted": [],
    "mixed": ["--enable-mixed-chunk"],
    "mtp-retracted": MTP,
    "no-buffer": ["--disable-overlap-schedule", "--mamba-radix-cache-strategy=no_buffer"],
    "uncached": ["--disable-radix-cache"],
    "fp8-pages": FP8,
    "mtp-fp8": [*MTP, *FP8, "--page-size=1"],
    "mtp-fp8-pages": [*MTP, *FP8, "--page-size=64"],
    "mtp-undeferred": MTP,
    "tree": TREE,
}
RETRACTIONS = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "23"}  # in steps
# One draft, since stock SGLang is wrong where several form a tree.
NGRAM = ["--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=2"]
NGRAM += ["--speculative-ngram-min-bfs-breadth=1", "--speculative-ngram-max-bfs-breadth=1"]
STOCK_DELTA_KERNELS = "gated_delta|sigmoid_gating|kda_packed|chunk_kda|flashinfergdn"


def run(parity, model, scenario, *extra):
    settings = json.dumps({"deferred_state": "undeferred" not in scenario})
    options = ["--engine=sglang", "--longest-prompt=500", *SMALL, *OPTIONS[scenario], *extra]
    variables = RETRACTIONS if "retracted" in scenario else {}
    with mock.patch.dict(os.environ, variables, EBBTIDE_SETTINGS=settings):
        report = parity(model, *options)
    check_report(report, scenario)
    stock, ours = report["stock"], report["ebbtide"]
    served = "fp8" in scenario and on_hopper()
    assert bool(kernels(ours, "ebbtide::attention::decode_kernel")) == served
    assert bool(kernels(ours, "ebbtide::attention::prefill")) == (served and "pages" in scenario)
    is_logged = "undeferred" not in scenario and scenario != "tree"
    assert bool(kernels(ours, "ebbtide::log::.*write_out_kernel")) == is_logged
    if is_logged and model in (QWEN, NEMOTRON):
        check_split(ours)
    return stock, ours


def check_delta_kernels(stock, ours, scenario):
    assert kernels(stock, STOCK_DELTA_KERNELS)
    assert bool(kernels(ours, CHUNK_KERNEL)) == on_hopper()
    assert bool(kernels(ours, STOCK_DELTA_KERNELS)) == (scenario == "tree" or not on_hopper())
    if scenario == "mtp-undeferred":
        assert kernels(ours, "ebbtide::delta::recurrent_kernel")
        assert all(kernels(each, "_recon_kernel") for each in (stock, ours))  # the fast verify
    elif scenario == "undeferred":
        assert kernels(ours, "ebbtide::delta::step_kernel")
    elif scenario != "tree":
        assert kernels(ours, "ebbtide::delta::deferred_kernel")
        assert not kernels(ours, "_recon_kernel")


@pytest.mark.parametrize("scenario", OPTIONS)
def test_sglang_qwen3_5(scenario, parity):
    check_delta_kernels(*run(parity, QWEN, scenario), scenario)


@pytest.mark.parametrize("scenario", OPTIONS)
def test_sglang_nemotron_h(scenario, parity):
    stock, ours = run(parity, NEMOTRON, scenario)
    assert kernels(stock, "selective_scan_update")
    assert kernels(ours, "ebbtide::mamba::(?!prefill::)")
    assert kernels(stock, "_chunk_scan")
    assert kernels(ours, "ebbtide::mamba::prefill::scan_kernel")
    assert not kernels(ours, "_chunk_scan")
    if scenario not in ("undeferred", "mixed"):  # a mixed chunk's decodes may be SGLang's
        assert not kernels(ours, "selective_scan_update")


@pytest.mark.parametrize("make", [checkpoints.qwen3_next, untrained.kimi_linear])
def test_sglang_other_layers(make, parity, tmp_path):
    report = run(parity, make(tmp_path), "retracted", "--attention-backend=triton")
    check_delta_kernels(*report, "retracted")
    if make is untrained.kimi_linear:
        check_split(report[1])


def test_sglang_kda_with_drafts(parity, tmp_path):
    model = untrained.kimi_linear(tmp_path)
    report = run(parity, model, "retracted", "--attention-backend=triton", *NGRAM)
    check_delta_kernels(*report, "retracted")
    check_split(report[1])


@pytest.mark.parametrize("model", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
def test_ngram_drafts_that_would_form_a_tree(model, tmp_path, monkeypatch):
    """Stock takes a tree for a chain. The limits come from its usual errors of 0.01 and 0.15."""
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"require": ["deferred_state"]}')
    text = text_for(model)
    prompts = [text[start : start + 200] for start in range(0, 6400, 200)]
    request = {"input_ids": prompts, "return_logprob": True}
    request["sampling_params"] = {"max_new_tokens": 128, "ignore_eos": True}
    options = [f"--model-path={model}", FLAG, *SMALL, *NGRAM, "--speculative-num-draft-tokens=6"]
    options += ["--max-running-requests=8", "--context-length=1024"]
    with serving(tmp_path / "log", "sglang.launch_server", *options) as call:
        answers = [answer["meta_info"] for answer in json.load(call("/generate", request))]
    samples = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logprobs, tokens, _ = map(list, zip(*answer["output_token_logprobs"], strict=True))
        samples.append(Sample(prompt, tokens, logprobs))
    exact = models.score(models.load(str(model), torch.float32), samples)
    errors = (torch.tensor([x for sample in samples for x in sample.logprobs]) - exact).abs()
    assert errors.mean() < 0.02
    assert errors.max() < 0.5
    assert sum(answer["spec_verify_ct"] for answer in answers) < len(errors) - 100  # some accepted


@pytest.mark.parametrize(
    ("model", "option"),
    [(QWEN, "--linear-attn-decode-backend"), (NEMOTRON, "--mamba-backend")],
    ids=["qwen3_5", "nemotron_h"],
)
def test_the_variable_selects_beside_named_kernels(model, option, tmp_path, monkeypatch):
    pytest.importorskip("flashinfer")
    monkeypatch.setenv("EBBTIDE", "1")
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"require": ["deferred_state"]}')
    log = serve_one_request(model, tmp_path, "--attention-backend=triton", option, "flashinfer")
    assert re.search(f"verify +. +ebbtide +replaces {option} flashinfer", log), log


def test_the_server_takes_the_flag_and_logs_its_table(tmp_path):
    log = serve_one_request(QWEN, tmp_path, "--attention-backend=ebbtide", *FP8)
    parts = [
        "GDN decode +3",
        "GDN verify +3",
        "deferred state writes +3",
        *["GDN prefill +3", "attention +1"] * on_hopper(),
    ]
    assert all(re.search(f"{part} +ebbtide", log) for part in parts), log


def serve_one_request(model, folder, *options):
    """Starts a server with MTP, checks its answer, and gives its log."""
    log, prompt = folder / "log", models.tokenise(str(model), "The return statement")
    common = [
        f"--model-path={model}",
        *SMALL,
        *MTP,
        "--max-running-requests=4",
        "--context-length=1024",
    ]
    request = {"input_ids": prompt, "return_logprob": True}
    request["sampling_params"] = {"max_new_tokens": 64, "ignore_eos": True}
    with serving(log, "sglang.launch_server", *common, *options) as call:
        answer = json.load(call("/generate", request))["meta_info"]
    logprobs, tokens, _ = map(list, zip(*answer["output_token_logprobs"], strict=True))
    assert_likely(model, prompt, tokens, logprobs)
    return log.read_text()


def test_sglang_bench_engine_reports_every_figure():
    """The model is too small for its times to mean anything, so none is judged."""
    command = [sys.executable, "-m", "ebbtide", "bench", "engine", "--engine=sglang", "--json"]
    sizes = ["--requests=4", "--repeats=1", "--turns=1", "--scenario=mtp"]
    report = json.loads(subprocess.check_output([*command, "--model", QWEN, *sizes, *SMALL]))
    runs = report["runs"]["mtp"]
    assert list(runs) == ["ebbtide", "SGLang", "ReplaySSM"]
    for run in runs.values():
        assert run["problem"] is None
        assert all(run[figure] > 0 for figure in Figure)
