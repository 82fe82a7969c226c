"""Deferred writes in a whole engine, beside stock vLLM on the same workloads, against fp32."""

from pathlib import Path

import pytest
import torch

import workloads
from checkpoints import NEMOTRON, QWEN
from ebbtide.bench.engine import model_shapes
from ebbtide.engines.common.table import DEFERRAL_PART
from ebbtide.harness.expectations import SPLIT_SUFFIX
from ebbtide.parity import models
from test_parity import on_hopper
from workloads import in_child, speculation, text_for

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


SMALL = "--kv-cache-memory-bytes=512M"
SYNC, PARTIAL_HITS = "--no-async-scheduling", "--prefix-match-unit=16"
SYNTHETIC = speculation("mtp", rejection_sample_method="synthetic", synthetic_acceptance_length=2.5)
NGRAM = speculation("ngram", 5, prompt_lookup_min=1, prompt_lookup_max=3)
ENGINES = {
    "decode": (
        ["--enable-sleep-mode"],
        "boundaries long_answers arrivals interruptions sleep",
    ),
    "decode-sync": ([SYNC, PARTIAL_HITS], "one_token_chunks streaming boundaries"),
    "mtp": (
        [speculation("mtp"), PARTIAL_HITS],
        "boundaries one_token_chunks long_answers arrivals interruptions",
    ),
    "mtp-sync": ([SYNTHETIC, SYNC], "boundaries all_accepted none_accepted"),
    "mtp-uncached": ([speculation("mtp"), "--no-enable-prefix-caching"], "arrivals interruptions"),
    "ngram": ([NGRAM], "boundaries long_answers"),
    "crowded": (["--num-gpu-blocks-override=90", "--max-num-seqs=32"], "crowding"),
}
# What must have happened in a workload, for it to have tested anything.
EVENTS = {
    "boundaries": {"hits": 20},
    "last_steps": {"hits": 6},
    "offloading": {"hits from the connector": 6},
    "checkpoints": {"hits": 6},
    "one_token_chunks": {"hits": 4},
    "interruptions": {"preemptions": 10},
    "sleep": {"preemptions": 10},
    "crowding": {"preemptions": 1},
    "all_accepted": {"steps of 4": 500},
    "none_accepted": {"steps of 1": 2000},
    "streaming_to_stops": {"stops": 20},
    "rows_without_drafts": {"after accepted drafts": 5},
}


@pytest.fixture(params=[QWEN, NEMOTRON], ids=lambda folder: folder.name)
def folder(request):
    return str(request.param)


@torch.no_grad()
def page_error(model, prefix, states):
    cache = model(torch.tensor([prefix], device=model.device), use_cache=True).past_key_values
    kept = [getattr(layer, "recurrent_states", None) for layer in cache.layers]
    kept = [x[0] if isinstance(x, dict) else x for x in kept]
    exact = torch.cat([x for x in kept if x is not None]).cpu()
    if model.config.model_type != "nemotron_h":  # transformers keeps GDN's state as [K, V]
        exact = exact.mT
    return float(((states - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)).max())


def figures(model, record):
    logprobs = torch.tensor([value for sample in record.samples for value in sample.logprobs])
    errors = (logprobs - models.score(model, record.samples)).abs()
    pages = torch.tensor([0.0, *(page_error(model, *page) for page in record.pages)])
    return {"mean": float(errors.mean()), "max": float(errors.max()), "page": float(pages.max())}


def compare_with_stock(folder, options, names, our_options=()):
    text = text_for(folder)
    ours, stock = (
        in_child(
            workloads.run, workloads.Job([SMALL, *given], names.split(), text, selected, folder)
        )
        for given, selected in (([*options, *our_options], True), (options, False))
    )
    model = models.load(folder, torch.float32)
    results = {name: (figures(model, ours[name]), figures(model, stock[name])) for name in ours}
    for name, result in results.items():
        print(name, *result, dict(ours[name].seen))

    # A workload is a few thousand tokens, and the two engines soon sample different ones.
    worst = {key: max(theirs[key] for _, theirs in results.values()) for key in ("max", "page")}
    for name, (own, theirs) in results.items():
        assert own["mean"] <= 1.3 * theirs["mean"], name
        assert own["max"] <= 4 * worst["max"], name
        assert own["page"] <= 2 * worst["page"], name
        for event, least in EVENTS.get(name, {}).items():
            assert ours[name].seen[event] >= least, (name, event)
    assert any(record.seen["write-backs"] for record in ours.values())


@pytest.mark.parametrize("engine", ENGINES)
def test_workloads(folder, engine):
    compare_with_stock(folder, *ENGINES[engine])


UNDEFERRED = '--additional-config={"ebbtide": {"deferred_state": false}}'
WRONG_ON_STOCK = {
    "async": (["--async-scheduling"], "streaming_to_stops"),
    "mtp-async": ([speculation("mtp"), "--async-scheduling"], "streaming_to_stops"),
    "mtp-undeferred": (
        [speculation("mtp"), SYNC, UNDEFERRED],
        "streaming_to_stops rows_without_drafts",
    ),
}


@pytest.mark.parametrize("engine", WRONG_ON_STOCK)
def test_requests_keep_their_place_in_their_states(folder, engine):
    """Stock is wrong here, so the limits come from its usual errors: mean 0.01, largest 0.15."""
    options, names = WRONG_ON_STOCK[engine]
    job = workloads.Job([SMALL, *options], names.split(), text_for(folder), model=folder)
    records, model = in_child(workloads.run, job), models.load(folder, torch.float32)
    for name, record in records.items():
        errors = figures(model, record)
        print(name, errors, dict(record.seen))
        assert errors["mean"] < 0.02, name
        assert errors["max"] < 0.5, name
        assert all(record.seen[event] >= least for event, least in EVENTS[name].items()), name


def test_prompts_leave_checkpoints():
    compare_with_stock(str(QWEN), [], "checkpoints arrivals")


def test_stochastic_rounding():
    """Stock rounds to nearest, since it may refuse the flag on this GPU."""
    options = [speculation("mtp"), "--mamba-ssm-cache-dtype=float16"]
    rounding = ["--enable-mamba-cache-stochastic-rounding", "--mamba-cache-philox-rounds=5"]
    compare_with_stock(str(NEMOTRON), options, "boundaries long_answers", rounding)


# The part, the namespace of its kernels, and the one that writes every state.
STEPS = {
    QWEN: ("GDN decode and verify", "ebbtide::delta::", "step_kernel"),
    NEMOTRON: ("Mamba-2 decode and verify", "ebbtide::mamba::", "direct_kernel"),
}
FALLBACKS = {
    "KV connector": [workloads.UNKNOWN_CONNECTOR],
    "no memory is left": [
        speculation("mtp"),
        "--num-gpu-blocks-override=48",
        "--kv-cache-memory-bytes=1M",
    ],
    "pooling": ["--runner=pooling", "--convert=embed"],
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_cannot_defer_starts_and_says_why(folder, reason):
    part, namespace, undeferred = STEPS[Path(folder)]
    job = workloads.Job([SMALL, *FALLBACKS[reason]], [], text_for(folder), model=folder)
    parts, launches, _ = in_child(workloads.run_briefly, job)
    served = part == "GDN decode and verify" or speculation("mtp") in FALLBACKS[reason]
    assert parts[part].served_by == ("ebbtide" if served else "vLLM")
    assert reason in parts[DEFERRAL_PART if served else part].fallback_reason
    assert not any("deferred_kernel" in name for name in launches)
    assert (namespace + undeferred in launches) == (served and reason != "pooling")


def test_the_27b_shape_shrinks_its_log_to_start(tmp_path):
    """A full log would leave fewer cache blocks than `max_num_seqs`, which vLLM refuses."""
    if torch.cuda.mem_get_info()[0] < 62 * 2**30:
        pytest.skip("needs 62 GiB of free GPU memory")
    options = ["--load-format=dummy", "--skip-tokenizer-init", "--max-num-batched-tokens=1024"]
    options += ["--max-num-seqs=41", f"--kv-cache-memory-bytes={2200 * 2**20}"]
    folder = model_shapes.write_config("qwen3.5-27b", tmp_path)
    job = workloads.Job(options, [], text_for(QWEN), model=str(folder))
    parts, launches, blocks = in_child(workloads.run_briefly, job)
    print(parts[DEFERRAL_PART].detail, blocks)
    assert blocks >= 41
    assert 4 <= int(parts[DEFERRAL_PART].detail.split()[0]) < 16
    assert "ebbtide::delta::deferred_kernel" + SPLIT_SUFFIX * on_hopper() in launches
