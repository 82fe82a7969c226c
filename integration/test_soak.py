"""Five minutes of rough traffic on each small model, with MTP, offloading and an FP8 cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import soak
from checkpoints import NEMOTRON, QWEN
from ebbtide.parity import models, verdict
from ebbtide.parity.records import Run
from test_parity import on_hopper
from workloads import in_child, speculation, text_for

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SECONDS, STOCK_SECONDS = 300, 60  # stock only shows what error to expect
OPTIONS = [speculation("mtp"), "--kv-cache-dtype=fp8", "--kv-cache-memory-bytes=512M"]
OPTIONS += ["--num-gpu-blocks-override=120"]  # too few for the requests that may run
OPTIONS += ["--kv-offloading-size=1"]
EVENTS = {"requests": 1000, "aborts": 30, "hits": 30, "preemptions": 100, "write-backs": 1}
WARM_UP_ROUNDS = 5
MOST_GROWTH = {"allocated": 2**20, "reserved": 64 * 2**20, "host": 64 * 2**20}


def figures(model, samples):
    """Also prints the worst request. A wrong state shows there as a run of large errors."""
    exact = models.score(model, samples)
    parts = exact.split([len(sample.tokens) for sample in samples])
    errors = [torch.tensor(x.logprobs) - part for x, part in zip(samples, parts, strict=True)]
    worst = max(range(len(samples)), key=lambda n: errors[n].abs().max())
    print(samples[worst], errors[worst].round(decimals=2), sep="\n")
    return verdict.figures(Run(samples, [0.0]), exact)


@pytest.mark.parametrize("folder", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
def test_soak(folder):
    text, runs = text_for(folder), ((True, SECONDS), (False, STOCK_SECONDS))
    jobs = [soak.Job(OPTIONS, [], text, ours, str(folder), seconds=time) for ours, time in runs]
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(in_child, soak.run, job) for job in jobs]
        model = models.load(str(folder), torch.float32)
        stock, ours = (figures(model, each.result().samples) for each in reversed(running))
    result = running[0].result()
    early, last = result.memory[WARM_UP_ROUNDS], result.memory[-1]
    print(dict(result.seen), early, last, stock, ours, sep="\n")

    assert all(result.seen[event] >= least for event, least in EVENTS.items())
    assert bool(result.seen["rounds with split states"]) == on_hopper()
    assert all(last[kind] - early[kind] <= most for kind, most in MOST_GROWTH.items())
    for figure in ("mean_error", "p99.9_error", "max_error"):
        assert ours[figure] <= verdict.LIMITS[figure] * stock[figure], figure
