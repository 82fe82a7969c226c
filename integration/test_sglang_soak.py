"""Rough traffic on SGLang's server: arrivals, aborts, next turns, retractions and cache flushes."""

import json
import random
import time
import urllib.error
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Timer

import pytest
import torch

import test_sglang
from checkpoints import NEMOTRON, QWEN
from ebbtide.engines.common.table import STATES_SPLIT
from ebbtide.parity import models, verdict
from ebbtide.parity.records import Run, Sample
from servers import FLAG, Server
from test_parity import on_hopper
from test_sglang import MTP, RETRACTIONS, SMALL
from workloads import text_for

pytestmark = test_sglang.pytestmark

ROUNDS, STOCK_ROUNDS, ROUND_SECONDS = 6, 2, 20  # stock only shows what error to expect
CLIENTS, LONGEST_PROMPT, LONGEST_ANSWER, SCORED_REQUESTS = 24, 700, 300, 240
# There are fewer rows than clients, and few enough slots that the radix cache keeps evicting.
OPTIONS = ["--max-running-requests=16", "--max-mamba-cache-size=100", "--context-length=1200"]
OPTIONS += ["--chunked-prefill-size=256"]
DEFERRAL = {"EBBTIDE_SETTINGS": '{"require": ["deferred_state"]}'}
EVENTS = {"requests": 300, "aborts": 10, "hits": 30, "retractions": 30}


def converse(server, text, seed):
    """A client's requests in a round. Most continue its last one, even if it was cut off."""
    rng, end = random.Random(seed), time.monotonic() + ROUND_SECONDS
    samples, seen, history = [], Counter(), []
    while time.monotonic() < end:
        if len(history) > LONGEST_PROMPT or rng.random() < 0.3:
            history = []
        start = rng.randrange(len(text) - 200)
        prompt, name = history + text[start : start + rng.randint(2, 200)], uuid.uuid4().hex
        limits = {"max_new_tokens": rng.randint(1, LONGEST_ANSWER), "ignore_eos": True}
        request = {"input_ids": prompt, "rid": name, "return_logprob": True}
        abort = Timer(rng.random() / 2, server, ("/abort_request", {"rid": name}))
        if rng.random() < 0.15:
            abort.start()
        answer = json.load(server("/generate", request | {"sampling_params": limits}))["meta_info"]
        abort.cancel()
        seen["requests"] += 1
        seen["aborts"] += answer["finish_reason"]["type"] == "abort"
        seen["hits"] += answer.get("cached_tokens", 0) > 0
        seen["retractions"] += answer.get("num_retractions", 0)
        if entries := answer.get("output_token_logprobs"):
            logprobs, tokens, _ = map(list, zip(*entries, strict=True))
            samples.append(Sample(prompt, tokens, logprobs))
            history = prompt + tokens
    return samples, seen


def soak(folder, log, rounds, *options):
    text, samples, seen = text_for(folder), [], Counter()
    options = f"--model-path={folder}", *SMALL, *OPTIONS, *options
    variables = RETRACTIONS | (DEFERRAL if FLAG in options else {})
    with Server(log, "sglang.launch_server", *options, variables=variables) as server:
        server.wait_until_healthy()
        for number in range(rounds):
            with ThreadPoolExecutor(CLIENTS) as pool:
                seeds = range(number * CLIENTS, (number + 1) * CLIENTS)
                for own, events in pool.map(lambda seed: converse(server, text, seed), seeds):
                    samples += own
                    seen += events
            with suppress(urllib.error.HTTPError):  # refused while a step is still in flight
                server("/flush_cache")
        server.wait_until_healthy()  # SGLang ends an idle server that has leaked a slot
    return random.Random(0).sample(samples, min(len(samples), SCORED_REQUESTS)), seen


@pytest.mark.parametrize(
    ("folder", "options"), [(QWEN, ["--enable-mixed-chunk"]), (NEMOTRON, MTP)], ids=["gdn", "mamba"]
)
def test_sglang_soak(folder, options, tmp_path):
    with ThreadPoolExecutor() as pool:
        stock_run = pool.submit(soak, folder, tmp_path / "stock", STOCK_ROUNDS, *options)
        our_samples, seen = soak(folder, tmp_path / "log", ROUNDS, *options, FLAG)
    model = models.load(str(folder), torch.float32)
    stock, ours = (
        verdict.figures(Run(samples, [0.0]), models.score(model, samples))
        for samples in (stock_run.result()[0], our_samples)
    )
    print(dict(seen), stock, ours, sep="\n")

    assert all(seen[event] >= least for event, least in EVENTS.items())
    assert (STATES_SPLIT in (tmp_path / "log").read_text()) == on_hopper()
    for figure in ("mean_error", "p99.9_error", "max_error"):
        assert ours[figure] <= verdict.LIMITS[figure] * stock[figure], figure
