"""What parity makes of two runs."""

import json
import math
import re
from pathlib import Path

import pytest
import torch

from ebbtide.engines.common.layers import GDN
from ebbtide.engines.common.rules import FallbackReasons
from ebbtide.engines.common.settings import PARTS
from ebbtide.engines.common.table import ALL_STEPS, Part, deferral_part, part_of, recurrent_parts
from ebbtide.harness import expectations
from ebbtide.parity import verdict
from ebbtide.parity.records import Run, Sample

FP32, STOCK = verdict.Baseline(False, 1024), verdict.Baseline(True, 1024)
TABLE = [
    part_of("vLLM", "GDN decode and verify", "gdn_decode", None),
    deferral_part(None),
    part_of("vLLM", "GDN prefill", "gdn_prefill", None),
    part_of("vLLM", "attention", "fp8_attention", None),
    part_of("vLLM", "Mamba-2 decode and verify", "mamba_decode", "switched off"),
]
KERNELS = ["delta::deferred_kernel", "log::commit_kernel", "delta::chunk::chunk_kernel"]
KERNELS += ["attention::decode_kernel", "attention::combine_kernel", "delta::norm_kernel"]


def figures(errors=(), rest=0.01, text_logprob=-2.0, kernels=KERNELS):
    logprobs = [*errors, *[rest] * (10_000 - len(errors))]
    launches = {f"ebbtide::{name}": 1 for name in kernels}
    run = Run([Sample([], [], logprobs)], [text_logprob], 0, launches)
    return verdict.figures(run, torch.zeros(10_000))


def judge(ours=(), both=(), baseline=FP32, table=TABLE, unreached=()):
    stock, ours = figures(**{"kernels": []} | dict(both)), figures(**dict(both) | dict(ours))
    return verdict.judge(stock, ours, expectations.from_table(table, dict(unreached)), baseline)


def failures(report):
    json.dumps(report, allow_nan=False)
    failed = {name for name, check in report["checks"].items() if not check["passed"]}
    assert report["passed"] == (not failed)
    return failed


@pytest.mark.parametrize(
    ("baseline", "ours", "failed"),
    [
        (FP32, {}, set()),
        (FP32, {"rest": 0.0116}, {"mean_error"}),
        (FP32, {"errors": [0.016] * 20}, {"p99.9_error"}),
        (FP32, {"errors": [0.041]}, {"max_error"}),
        (FP32, {"errors": [math.nan]}, {"absolute_error", *verdict.NOISE_FLOOR}),
        (FP32, {"text_logprob": -2.0011}, {"perplexity"}),
        (FP32, {"kernels": []}, {"ebbtide_launches", "promised_kernels"}),
        (STOCK, {"rest": 0.0199}, set()),
        (STOCK, {"rest": 0.0201}, {"mean_error"}),
        (STOCK, {"errors": [0.063] * 20}, {"p99.9_error"}),
        (STOCK, {"errors": [0.21]}, {"max_error"}),
        (STOCK, {"text_logprob": -2.0011}, {"perplexity"}),
    ],
)
def test_each_limit(baseline, ours, failed):
    assert failures(judge(ours, baseline=baseline)) == failed


def test_a_stock_engine_that_gives_nan_is_named_as_the_cause():
    report = judge({"errors": []}, {"errors": [math.nan]})
    assert "absolute_error" in failures(report)
    assert "even without ebbtide" in report["checks"]["absolute_error"]["cause"]


def test_ebbtide_is_not_compared_with_itself():
    assert failures(judge(both={"kernels": KERNELS})) == {"ebbtide_launches"}


@pytest.mark.parametrize(("error", "failed"), [(0.009, set()), (0.011, {"mean_error"})])
def test_a_stock_engine_without_noise_is_still_a_yardstick(error, failed):
    assert failures(judge({"rest": error}, {"rest": 0.0}, STOCK)) == failed


@pytest.mark.parametrize(
    ("baseline", "error", "passes"),
    [
        (FP32, 0.06, True),
        (FP32, 0.3, False),
        (FP32._replace(is_quantised=True), 0.3, True),
        (FP32._replace(is_quantised=True), 0.92, False),
        (STOCK._replace(is_quantised=True), 0.3, False),
    ],
)
def test_an_error_that_stock_shares(baseline, error, passes):
    report = judge(both={"rest": error}, baseline=baseline)
    assert failures(report) == (set() if passes else {"absolute_error"})


@pytest.mark.parametrize("perplexity", [1021, 1976])
def test_chance_passes_only_where_fp32_vouches_for_the_weights(perplexity):
    both = {"text_logprob": -math.log(perplexity)}
    assert not failures(judge(both=both))
    assert failures(judge(both=both, baseline=STOCK)) == {"better_than_chance"}


@pytest.mark.parametrize(
    ("lost", "parts"),
    [
        ("delta::deferred_kernel", "GDN decode and verify, deferred state writes"),
        ("log::commit_kernel", "deferred state writes"),
        ("delta::chunk::chunk_kernel", "GDN prefill"),
        ("attention::decode_kernel", "attention"),
    ],
)
def test_each_part_needs_its_own_kernel(lost, parts):
    report = judge({"kernels": [name for name in KERNELS if name != lost]})
    assert failures(report) == {"promised_kernels"}
    assert report["checks"]["promised_kernels"]["cause"].endswith(f"for: {parts}.")


@pytest.mark.parametrize("ran_split", [True, False])
@pytest.mark.parametrize("reason", [None, "they aren't fp32"])
def test_the_table_says_whether_states_are_split(reason, ran_split):
    reasons = FallbackReasons(None, None, None, None, reason)
    table = recurrent_parts("vLLM", GDN, reasons, {ALL_STEPS: ""}, "a log")
    step = KERNELS[0] + expectations.SPLIT_SUFFIX * ran_split
    report = judge({"kernels": [step, *KERNELS[1:]]}, table=table)
    assert report["passed"] == (ran_split == (reason is None))


def test_a_part_that_the_batches_need_not_reach_is_shown_as_unmeasured():
    unreached = {"fp8_attention": "too short"}
    report = judge({"kernels": KERNELS[:3]}, unreached=unreached)
    assert not failures(report)
    assert report["parts"]["attention"] == {"status": "unmeasured", "detail": "too short"}
    assert judge(unreached=unreached)["parts"]["attention"]["status"] == "ok"


@pytest.mark.parametrize("order", [1, -1])
def test_one_worker_that_reaches_a_part_decides(order):
    both = [
        *expectations.from_table(TABLE, {}),
        *expectations.from_table(TABLE, {"attention": "too short"}),
    ]
    assert expectations.check(both[::order], {})["attention"]["status"] == "failed"


def test_kernels_without_a_table_fail():
    assert failures(judge(table=[Part("attention", "vLLM", "no")])) == {"promised_kernels"}


def test_every_part_promises_kernels_that_exist():
    assert expectations.KERNELS.keys() == set(PARTS)
    names = []
    for file in (Path(__file__).parents[2] / "csrc").rglob("*.cu*"):
        source = file.read_text()
        for kernel in re.findall(r"__global__ .*?(\w+_kernel)\(", source, re.DOTALL):
            names.append("::".join([*re.findall(r"namespace ([\w:]+) {", source)[:1], kernel]))
    for pattern in {x for patterns in expectations.KERNELS.values() for x in patterns}:
        assert any(re.match(pattern, name) for name in names), pattern
