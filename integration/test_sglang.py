"""Whole models in SGLang, with and without ebbtide."""

import importlib.util

import pytest

import checkpoints
import untrained
from checkpoints import NEMOTRON, QWEN
from test_parity import CHUNK_KERNEL, check_report, kernels, on_hopper

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang"),
]

# Fixed cache sizes let several small engines share a GPU.
SMALL = ["--engine=sglang", "--longest-prompt=500", "--max-total-tokens=200000"]
SMALL += ["--max-mamba-cache-size=640", "--sampling-backend=pytorch", "--grammar-backend=none"]
MTP = ["--speculative-algorithm=NEXTN", "--speculative-num-steps=3"]
MTP += ["--speculative-eagle-topk=1", "--speculative-num-draft-tokens=4"]
TREE = [*MTP, "--speculative-eagle-topk=2", "--attention-backend=triton"]
FP8 = ["--kv-cache-dtype=fp8_e4m3"]
OPTIONS = {
    "plain": [],
    "mtp": MTP,
    "uncached": ["--disable-radix-cache"],
    "fp8": FP8,
    "mtp-fp8": MTP + FP8,
    "mtp-fp8-pages": [*MTP, *FP8, "--page-size=64"],
    "tree": TREE,
}
STOCK_DELTA_KERNELS = "gated_delta|sigmoid_gating|kda_packed|chunk_kda|flashinfergdn"


def run(parity, model, scenario, *extra):
    report = parity(model, *SMALL, *OPTIONS[scenario], *extra)
    check_report(report, scenario)
    stock, ours = report["stock"], report["ebbtide"]
    served = "fp8" in scenario and on_hopper()
    assert bool(kernels(ours, "ebbtide::attention::decode_kernel")) == served
    assert bool(kernels(ours, "ebbtide::attention::prefill")) == (served and "pages" in scenario)
    return stock, ours


def check_delta_kernels(stock, ours, scenario):
    assert kernels(stock, STOCK_DELTA_KERNELS)
    assert bool(kernels(ours, CHUNK_KERNEL)) == on_hopper()
    assert bool(kernels(ours, STOCK_DELTA_KERNELS)) == (scenario == "tree" or not on_hopper())
    if "mtp" in scenario:
        assert kernels(ours, "ebbtide::delta::recurrent_kernel")
        assert all(kernels(each, "_recon_kernel") for each in (stock, ours))  # the fast verify
    elif scenario != "tree":
        assert kernels(ours, "ebbtide::delta::step_kernel")


@pytest.fixture(autouse=True)
def _all_attention_is_ours(monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"short_prefill_attention": true}')


@pytest.mark.parametrize("scenario", OPTIONS)
def test_sglang_qwen3_5(scenario, parity):
    check_delta_kernels(*run(parity, QWEN, scenario), scenario)


@pytest.mark.parametrize("scenario", OPTIONS)
def test_sglang_nemotron_h(scenario, parity):
    stock, ours = run(parity, NEMOTRON, scenario)
    assert kernels(stock, "selective_scan_update")
    assert kernels(ours, "ebbtide::mamba::")
    if OPTIONS[scenario][:1] == MTP[:1]:
        assert not kernels(ours, "selective_scan_update")


@pytest.mark.parametrize("make", [checkpoints.qwen3_next, untrained.kimi_linear])
def test_sglang_other_layers(make, parity, tmp_path):
    report = run(parity, make(tmp_path), "plain", "--attention-backend=triton")
    check_delta_kernels(*report, "plain")
