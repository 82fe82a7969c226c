"""Whole models, with and without ebbtide."""

import json
import re

import pytest
import torch
from typer.testing import CliRunner

import checkpoints
import untrained
from checkpoints import NEMOTRON, QWEN
from ebbtide.harness.expectations import SPLIT_SUFFIX
from ebbtide.harness.reports import CommandError
from ebbtide.ops.library import has_warpgroup_mma
from ebbtide.parity import in_transformers, models
from ebbtide.parity.records import Sample
from ebbtide_entry.command import DEFAULT_MODEL, app

pytestmark = pytest.mark.slow

# A fixed cache size lets several small engines share a GPU.
SMALL = ["--longest-prompt=500", "--kv-cache-memory-bytes=1G", "--gpu-memory-utilization=0.05"]
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
# An untrained model would reject every draft, so they are accepted at random.
NGRAM = [
    "--speculative-config",
    '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1, '
    '"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.75, 0.5, 0.25]}',
]
NO_WARM_UP = ["--kernel-config", '{"enable_jit_warmup": false}']  # it compiles unused samplers
UNCACHED = ["--no-enable-prefix-caching"]
UNDEFERRED = ["--additional-config", '{"ebbtide": {"deferred_state": false}}']
FP8 = ["--kv-cache-dtype=fp8"]
FULL_GRAPHS = "-cc.cudagraph_mode=FULL"
FLASH_ATTENTION = "cutlass::device_kernel|flash_fwd"  # versions 3 and 4
STOCK_STEP_KERNELS = "causal_conv1d_update|fused_recurrent|sigmoid_gating|gdn_decode"
STOCK_PREFILL_KERNELS = "flashinfergdn|chunk_gated_delta|gather_initial_states|scatter_states"
STOCK_MAMBA_PREFILL_KERNELS = "causal_conv1d_fwd|_chunk_(scan|state|cumsum)_fwd|state_passing"
CHUNK_KERNEL = "ebbtide::delta::chunk::"
STRICT = "--worker-cls=no_flashinfer.StrictWorker"
AGAINST_STOCK = "--against=stock"
FAULTY = "--worker-cls=planted_fault.FaultyWorker"

SCENARIOS = {
    "qwen3_5": (None, []),
    "qwen3_5-mtp": (None, MTP),
    "qwen3_5-uncached": (None, UNCACHED),
    "qwen3_5-mtp-uncached": (None, MTP + UNCACHED),
    "qwen3_5-undeferred": (None, UNDEFERRED),
    "qwen3_5-mtp-undeferred": (None, MTP + UNDEFERRED),
    "qwen3_next": (checkpoints.qwen3_next, ["--moe-backend=triton"]),
    "qwen3_next-mtp": (checkpoints.qwen3_next, ["--moe-backend=triton", *MTP]),
    "conditional_generation": (checkpoints.conditional_generation, ["--language-model-only"]),
    "static_fp8": (checkpoints.static_fp8, ["--reference", QWEN]),
}
KDA_SCENARIOS = {"kimi_linear": [], "kimi_linear-ngram": NGRAM}
MAMBA_SCENARIOS = {
    "nemotron_h": (None, []),
    "nemotron_h-mtp": (None, MTP),
    "nemotron_h-uncached": (None, UNCACHED),
    "nemotron_h-mtp-uncached": (None, MTP + UNCACHED),
    "nemotron_h-mtp-undeferred": (None, MTP + UNDEFERRED),
    "mamba2": (untrained.mamba2, ["--enable-prefix-caching"]),
    "mamba2-uncached": (untrained.mamba2, []),  # vLLM's default for a model without attention
    "falcon_h1": (untrained.falcon_h1, []),
    "granite": (untrained.granite, []),
}

ATTENTION_SCENARIOS = {
    "qwen3_5": (lambda folder: QWEN, []),
    "qwen3_5-mtp": (lambda folder: QWEN, MTP),
    "nemotron_h": (lambda folder: NEMOTRON, []),
    "nemotron_h-mtp": (lambda folder: NEMOTRON, MTP),
    "llama-full-graphs": (untrained.llama, [FULL_GRAPHS]),
    "gemma2": (untrained.gemma2, []),  # a window, and a softcap
}


@pytest.fixture
def kimi(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_KIMI_K3_GEMM_AR", "0")  # for several GPUs, and it imports CuTe's DSL
    return untrained.kimi_linear(tmp_path)


def with_smoke(scenarios, chosen):
    """Parametrizes a test with the scenarios, and puts one of them in the short GPU tier."""
    marks = {name: [] for name in scenarios}
    marks[chosen].append(pytest.mark.gpu_smoke)
    cases = [pytest.param(name, marks=own) for name, own in marks.items()]
    return pytest.mark.parametrize("scenario", cases)


def kernels(run, pattern):
    return {name for name in run["kernels"] if re.search(pattern, name)}


def on_hopper():
    return has_warpgroup_mma(torch.cuda.current_device())


def check_split(ours):
    """On Hopper, an fp32 state of the usual sizes is split."""
    assert bool(kernels(ours, f"deferred_kernel{SPLIT_SUFFIX}")) == on_hopper()


def check_prefill(stock, ours):
    """On Hopper prompts run in our chunks, with no states gathered or scattered."""
    assert kernels(stock, STOCK_PREFILL_KERNELS)
    assert bool(kernels(ours, STOCK_PREFILL_KERNELS)) != on_hopper()
    assert bool(kernels(ours, CHUNK_KERNEL)) == on_hopper()


def check_mamba_prefill(stock, ours):
    assert kernels(stock, STOCK_MAMBA_PREFILL_KERNELS)
    assert not kernels(ours, STOCK_MAMBA_PREFILL_KERNELS)
    assert kernels(ours, "ebbtide::mamba::prefill::scan_kernel")


def check_steps(stock, ours, scenario):
    """None of vLLM's decode or verify kernels ran with ebbtide, in pure or mixed batches."""
    assert kernels(stock, STOCK_STEP_KERNELS)
    assert not kernels(ours, STOCK_STEP_KERNELS)
    assert not stock["ebbtide_launches"]
    assert bool(kernels(ours, "::step_kernel$")) == ("undeferred" in scenario)
    assert bool(kernels(ours, "::deferred_kernel")) != ("undeferred" in scenario)


def check_fault_is_caught(report):
    assert report["checks"]["ebbtide_launches"]["passed"]
    assert not report["checks"]["mean_error"]["passed"]
    assert not report["passed"]


def check_fault_is_caught_against_stock(report):
    failed = {name for name, check in report["checks"].items() if not check["passed"]}
    assert {"p99.9_error", "max_error"} <= failed <= {"mean_error", "p99.9_error", "max_error"}


def check_fault_is_caught_untrained(report):
    """Such a model's report fails anyway, so this names the check that the fault must fail."""
    assert report["checks"]["ebbtide_launches"]["passed"]
    assert not report["checks"]["p99.9_error"]["passed"]


def check_parts(report):
    """Every part that the table gives to ebbtide ran. With drafts, no step is a plain decode."""
    unreached = {name for name, part in report["parts"].items() if part["status"] != "ok"}
    assert unreached < report["parts"].keys(), report["parts"]
    assert unreached <= {"GDN decode", "KDA decode"}, report["parts"]


def check_report(report, scenario):
    assert report["passed"], report["checks"]
    check_parts(report)
    ours = report["ebbtide"]
    assert min(ours["sampled_tokens"], ours["scored_tokens"]) >= 40_000
    assert (ours["cached_prompt_tokens"] > 0) != ("uncached" in scenario)


def check_against_stock(report, trained=True):
    """An untrained model fails one check, which takes it for one whose weights never loaded."""
    failed = [name for name, check in report["checks"].items() if not check["passed"]]
    assert failed == ([] if trained else ["better_than_chance"]), report["checks"]
    assert (report["against"], report["passed"]) == ("stock", trained)
    assert report["stock"]["mean_error"] > 0
    check_parts(report)


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_vllm(scenario, parity, tmp_path):
    convert, options = SCENARIOS[scenario]
    strict = [STRICT] if on_hopper() else []
    report = parity(convert(tmp_path) if convert else QWEN, *SMALL, *strict, *options)
    stock, ours = report["stock"], report["ebbtide"]
    check_report(report, scenario)
    check_prefill(stock, ours)
    check_steps(stock, ours, scenario)
    if not convert and "undeferred" not in scenario:
        check_split(ours)
    if scenario == "static_fp8":
        quantising = [
            sum(n for k, n in r["kernels"].items() if "quant" in k) for r in (stock, ours)
        ]
        assert quantising[1] <= quantising[0]


@pytest.mark.gpu
@with_smoke(KDA_SCENARIOS, "kimi_linear-ngram")
def test_vllm_with_kda(scenario, parity, kimi):
    report = parity(kimi, *SMALL, *NO_WARM_UP, *KDA_SCENARIOS[scenario])
    stock, ours = report["stock"], report["ebbtide"]
    check_report(report, scenario)
    check_prefill(stock, ours)
    check_steps(stock, ours, scenario)
    check_split(ours)


@pytest.mark.gpu
@with_smoke(MAMBA_SCENARIOS, "nemotron_h-mtp")
def test_vllm_with_mamba(scenario, parity, tmp_path):
    make, options = MAMBA_SCENARIOS[scenario]
    report = parity(make(tmp_path) if make else NEMOTRON, *SMALL, *options)
    stock, ours = report["stock"], report["ebbtide"]
    check_report(report, scenario)

    assert kernels(stock, "selective_scan_update")
    assert not kernels(ours, "selective_scan_update")
    check_mamba_prefill(stock, ours)
    steps = kernels(ours, "ebbtide::mamba::(?!prefill::)")
    if "undeferred" in scenario:
        assert steps
        assert not kernels(ours, "deferred_kernel")
    else:
        is_split = on_hopper() and not make  # The other models' states aren't fp32.
        assert steps == {"ebbtide::mamba::deferred_kernel" + SPLIT_SUFFIX * is_split}
        assert not kernels(ours, "causal_conv1d_update")


@pytest.mark.gpu
def test_our_mamba_prefill_beside_vllms_decode(parity):
    report = parity(NEMOTRON, *SMALL, *UNDEFERRED)
    check_report(report, "undeferred")
    check_mamba_prefill(report["stock"], report["ebbtide"])
    assert kernels(report["ebbtide"], "selective_scan_update")


@pytest.mark.gpu
@with_smoke(ATTENTION_SCENARIOS, "qwen3_5-mtp")  # which is the tier's GDN model too
def test_vllm_with_the_fp8_cache(scenario, parity, tmp_path):
    if not on_hopper():
        pytest.skip("needs Hopper")
    make, options = ATTENTION_SCENARIOS[scenario]
    report = parity(make(tmp_path), *SMALL, *FP8, *options)
    stock, ours = report["stock"], report["ebbtide"]
    assert report["passed"], report["checks"]
    check_parts(report)
    assert kernels(ours, "ebbtide::attention::decode_kernel")
    assert kernels(stock, FLASH_ATTENTION)
    assert kernels(ours, "ebbtide::attention::prefill_kernel")
    assert not kernels(ours, FLASH_ATTENTION)


@pytest.mark.gpu
@pytest.mark.parametrize("model", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
def test_a_planted_fault_fails(model, parity):
    check_fault_is_caught(parity(model, *SMALL, *MTP, FAULTY))


@pytest.mark.gpu
def test_a_planted_fault_fails_with_kda(parity, kimi):
    check_fault_is_caught(parity(kimi, *SMALL, *NO_WARM_UP, *NGRAM, FAULTY))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], MTP, FP8], ids=["decode", "mtp", "fp8"])
@pytest.mark.parametrize("model", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
def test_against_stock(model, options, parity):
    check_against_stock(parity(model, *SMALL, *options, AGAINST_STOCK))


@pytest.mark.gpu
@pytest.mark.parametrize("model", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
def test_a_planted_fault_fails_against_stock(model, parity):
    report = parity(model, *SMALL, *MTP, FAULTY, AGAINST_STOCK)
    check_fault_is_caught_against_stock(report)


@pytest.mark.gpu
@pytest.mark.parametrize("split", ["--tensor-parallel-size=2", "--pipeline-parallel-size=2"])
def test_against_stock_on_two_gpus(split, parity):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_against_stock(parity(QWEN, *SMALL, split, AGAINST_STOCK))


@pytest.mark.gpu
def test_an_engine_that_skips_the_weights_fails_against_stock(parity):
    report = parity(QWEN, *SMALL, "--tokens=2000", "--load-format=dummy", AGAINST_STOCK)
    assert not report["checks"]["better_than_chance"]["passed"]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], MTP], ids=["decode", "mtp"])
def test_the_released_checkpoint(options, parity):
    try:
        models.tokenise(DEFAULT_MODEL, "")
    except CommandError as error:
        pytest.skip(str(error).splitlines()[0])
    report = parity(DEFAULT_MODEL, *options)
    assert report["passed"], report["checks"]


def parity_in_transformers(*options):
    """Runs the command in this process, where fixtures can reach it."""
    arguments = ["parity", "--json", f"--model={QWEN}", "--engine=transformers", *options]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["passed"] else 1)
    return report


@pytest.mark.parametrize(
    ("against", "chosen", "tokens"), [("auto", "fp32", 8000), ("stock", "stock", 4096)]
)
def test_transformers(against, chosen, tokens, fast_bf16):
    options = f"--tokens={tokens}", "--longest-prompt=256", f"--against={against}"
    report = parity_in_transformers(*options)
    assert (report["against"], report["passed"]) == (chosen, True), report["checks"]


def test_lost_state_writes_fail_against_stock_in_transformers(fast_bf16, monkeypatch):
    step, generator = in_transformers.fused_delta_step, torch.Generator().manual_seed(0)

    def faulty_step(*args, **options):
        state = args[5]
        lost = (torch.rand(len(state), generator=generator) < 1 / 100).to(state.device)
        before, out = state[lost], step(*args, **options)
        state[lost] = before
        return out

    monkeypatch.setattr(in_transformers, "fused_delta_step", faulty_step)
    report = parity_in_transformers("--tokens=4096", "--longest-prompt=64", AGAINST_STOCK)
    check_fault_is_caught_against_stock(report)


def test_another_model_as_the_reference_fails(parity):
    options = "--engine=transformers", "--tokens=256", "--longest-prompt=64"
    report = parity(QWEN, *options, "--reference", NEMOTRON)
    assert "don't compute the same model" in report["checks"]["absolute_error"]["cause"]
    assert not report["passed"]


@pytest.mark.parametrize("convert", [checkpoints.qwen3_next, checkpoints.conditional_generation])
def test_converted_checkpoints_compute_the_same_function(convert, tmp_path):
    ids = models.tokenise(str(QWEN), pytest.approx.__doc__)[:100]
    scores = [
        models.score(models.load(str(folder), torch.float32), [Sample(ids[:1], ids[1:], [])])
        for folder in (QWEN, convert(tmp_path))
    ]
    torch.testing.assert_close(*scores, rtol=0, atol=1e-3)


@pytest.mark.parametrize("make", [untrained.mamba2, untrained.falcon_h1, untrained.granite])
def test_scores_are_the_models_own(make, tmp_path):
    folder = str(make(tmp_path))
    model, ids = models.load(folder, torch.float32), models.tokenise(folder, re.__doc__)[:40]
    with torch.no_grad():
        logits = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0]
    expected = logits.log_softmax(1)[range(len(logits)), ids[1:]]
    scores = models.score(model, [Sample(ids[:1], ids[1:], [])])
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-3)
