"""The newest hybrids in vLLM, each against the stock engine, with drafts and prefix-cache hits."""

import json

import pytest

import flagships
from test_parity import (
    AGAINST_STOCK,
    CHUNK_KERNEL,
    FAULTY,
    NGRAM,
    NO_WARM_UP,
    SMALL,
    STOCK_STEP_KERNELS,
    UNDEFERRED,
    check_against_stock,
    check_fault_is_caught_untrained,
    kernels,
    on_hopper,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

OPTIONS = {
    "glm": [],
    "kimi_k3": [],
    "ling": [f"--hf-overrides={json.dumps(flagships.LING_OVERRIDES)}"],
    "olmo": [],
    "qwen4_exp": ["--moe-backend=triton"],
}
SCENARIOS = {"plain": [], "drafts": NGRAM, "drafts-undeferred": NGRAM + UNDEFERRED}


@pytest.fixture(params=OPTIONS)
def name(request):
    return request.param


@pytest.fixture
def against_stock(name, parity, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_KIMI_K3_GEMM_AR", "0")  # for several GPUs, and it imports CuTe's DSL
    model = getattr(flagships, name)(tmp_path)
    common = [*SMALL, *NO_WARM_UP, "--enable-prefix-caching", AGAINST_STOCK, *OPTIONS[name]]
    return lambda *options: parity(model, *common, *options)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_parity(name, scenario, against_stock):
    report = against_stock(*SCENARIOS[scenario])
    check_against_stock(report, trained=False)
    ours = report["ebbtide"]
    assert ours["cached_prompt_tokens"] > 0
    step = "step_kernel" if "undeferred" in scenario else "deferred_kernel"
    assert kernels(ours, f"ebbtide::delta::{step}")
    assert not kernels(ours, f"{STOCK_STEP_KERNELS}|kda_decode")
    assert bool(kernels(ours, CHUNK_KERNEL)) == (on_hopper() and name != "olmo")


def test_a_planted_fault_fails(against_stock):
    check_fault_is_caught_untrained(against_stock(*NGRAM, FAULTY))
