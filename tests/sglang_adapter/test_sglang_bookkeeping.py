"""Random traffic through SGLang's own scheduler and cache, with every token's output checked.

EBBTIDE_TEST_SEEDS=n runs every family in every mode, with and without drafts, on n seeds.
"""

import itertools
import os
from typing import NamedTuple

import cpu_server
import pytest
from decode_peer import PrefillTraffic
from host_traffic import HostTraffic
from prefill_peer import DecodeTraffic, UnforcedDecodeTraffic
from scripts import WrongOutput
from sglang.srt.managers.cache_controller import LayerDoneCounter
from tiny_model import SHAPES
from traffic import EarlyTraffic, Traffic

from ebbtide.engines.sglang import retraction
from ebbtide.engines.sglang.state_log.pool_log import LastingLog, VerifyLog, log_of

pytestmark = pytest.mark.slow

# Of the batches of 1 to 4 requests, one is padded and one is too large for a graph.
SMALL = ["--max-running-requests=4", "--cuda-graph-bs-decode", "1", "3"]
SMALL += ["--max-total-tokens=400", "--max-mamba-cache-size=22", "--chunked-prefill-size=24"]
SMALL += ["--mamba-track-interval=8"]
DRAFTS = ["--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=4"]
DRAFTS += ["--speculative-ngram-max-bfs-breadth=1"]
PLAIN_LOOP = "--disable-overlap-schedule"
LAZY = "--mamba-radix-cache-strategy=extra_buffer_lazy"
# In the plain loop, SGLang has no extra buffer unless it is asked for one.
EXTRA_BUFFER = ["--mamba-radix-cache-strategy=extra_buffer", PLAIN_LOOP]
NO_BUFFER = ["--mamba-radix-cache-strategy=no_buffer", PLAIN_LOOP]
DECODE_SERVER = ["--disaggregation-mode=decode", "--disaggregation-transfer-backend=fake"]
DECODE_SERVER += ["--num-reserved-decode-tokens=8"]
PREFILL_SERVER = ["--disaggregation-mode=prefill"]
HICACHE = ["--enable-hierarchical-cache", "--hicache-ratio=8", "--max-total-tokens=192"]

ALWAYS = {"row reused", "slot reused", "padded graph", "eager step", "more steps than a log holds"}
ALWAYS |= {"finish by stop", "finish by length", "abort after a step"}
PREFILLS = {"later chunk", "resumed after retraction", "flush"}
HITS = {"hit on a prefilled state", "hit on a decoded state"}
LOADS = {"decoded state loaded back"}
BACKUPS = {"backup restored"}
OVERLAP = {"step past the end"}
MIXED = {"mixed batch", "extend after a step"}
ACCEPTED = {f"{count} drafts accepted" for count in range(4)}
SENDS = {"state sent", "row reused", "slot reused", "later chunk", "hit on a prefilled state"}


class Mode(NamedTuple):
    options: list[str]
    events: set[str]
    client: type = Traffic


MODES = {
    "default": Mode([], PREFILLS | HITS | OVERLAP),
    "rare tracks": Mode(["--mamba-track-interval=24"], PREFILLS | HITS | OVERLAP),
    "plain loop": Mode(EXTRA_BUFFER, PREFILLS | HITS),
    "mixed chunks": Mode(["--enable-mixed-chunk", PLAIN_LOOP], PREFILLS | HITS | MIXED),
    "mixed chunks with overlap": Mode(["--enable-mixed-chunk"], PREFILLS | HITS | OVERLAP | MIXED),
    "early results": Mode(["--enable-mixed-chunk"], PREFILLS | HITS | MIXED, EarlyTraffic),
    "lazy buffer": Mode([LAZY], PREFILLS | HITS | OVERLAP),
    "few pages": Mode(["--page-size=8", "--max-total-tokens=192"], PREFILLS | HITS | OVERLAP),
    "no buffer": Mode(NO_BUFFER, PREFILLS | HITS),
    "no cache": Mode(["--disable-radix-cache"], PREFILLS | OVERLAP),
    "sessions": Mode(["--enable-streaming-session"], PREFILLS | HITS | OVERLAP),
    "hicache": Mode([*HICACHE, *EXTRA_BUFFER], LOADS, HostTraffic),
    "hicache with overlap": Mode(HICACHE, LOADS | OVERLAP, HostTraffic),
    "hicache on eviction": Mode(
        [*HICACHE, "--hicache-write-policy=write_back", *EXTRA_BUFFER], LOADS, HostTraffic
    ),
    "hicache with no buffer": Mode([*HICACHE, *NO_BUFFER], LOADS, HostTraffic),
    "decode server": Mode([*DECODE_SERVER, PLAIN_LOOP], BACKUPS, DecodeTraffic),
    "decode server with overlap": Mode(DECODE_SERVER, BACKUPS | OVERLAP, DecodeTraffic),
    "full decode server": Mode(
        [*DECODE_SERVER, "--max-total-tokens=160"], BACKUPS | OVERLAP, UnforcedDecodeTraffic
    ),
}
CASES = [
    ("gdn", "default", False),
    ("kda", "default", True),
    ("mamba", "default", False),
    ("gdn", "rare tracks", True),
    ("kda", "mixed chunks", False),
    ("mamba", "mixed chunks with overlap", False),
    ("mamba", "lazy buffer", True),
    ("mamba", "few pages", False),
    ("gdn", "no buffer", False),
    ("mamba", "no cache", True),
    ("gdn", "hicache with overlap", False),
    ("mamba", "hicache", True),
    ("gdn", "decode server", False),
    ("kda", "decode server with overlap", True),
    ("mamba", "full decode server", False),
]
PREFILL_CASES = [("gdn", True), ("mamba", False)]
if SEEDS := int(os.environ.get("EBBTIDE_TEST_SEEDS", "0")):
    CASES = [
        (family, mode, drafts)
        for family, mode, drafts in itertools.product(SHAPES, MODES, (False, True))
        # SGLang doesn't mix chunks with n-gram drafts.
        if not (drafts and "--enable-mixed-chunk" in MODES[mode].options)
        and (drafts or mode != "sessions")  # where only a verify has a log
    ]
    PREFILL_CASES = list(itertools.product(SHAPES, (False, True)))


def start(folder, family, options, drafts=False):
    return cpu_server.start(family, folder, *SMALL, *options, *(DRAFTS if drafts else ()))


@pytest.mark.parametrize("seed", range(SEEDS or 1))
@pytest.mark.parametrize(("family", "mode", "drafts"), CASES)
def test_every_output_is_that_of_the_whole_text(family, mode, drafts, seed, tmp_path):
    options, events, client = MODES[mode]
    with start(tmp_path, family, options, drafts) as server:
        log = log_of(server.runner.token_to_kv_pool_allocator.state.pool)
        assert type(log) is (VerifyLog if mode == "sessions" else LastingLog)
        assert (log._log.cursors.shape[1] > 4) == (mode != "sessions")  # whether it splits
        wanted = ALWAYS | events | (ACCEPTED if drafts else set())
        assert not wanted - set(client(server, f"{family} {mode} {seed}").run(wanted))


@pytest.mark.parametrize("seed", range(SEEDS or 1))
@pytest.mark.parametrize(("family", "overlaps"), PREFILL_CASES)
def test_a_prefill_server_has_no_log_and_sends_exact_states(family, overlaps, seed, tmp_path):
    with start(tmp_path, family, PREFILL_SERVER + ([] if overlaps else [PLAIN_LOOP])) as server:
        assert log_of(server.runner.token_to_kv_pool_allocator.state.pool) is None
        assert not SENDS - set(PrefillTraffic(server, f"{family} {seed}").run(SENDS))


def test_the_log_works_beside_sglangs_own_prefill(tmp_path, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"mamba_prefill": false}')
    wanted = PREFILLS | HITS | MIXED
    with start(tmp_path, "mamba", ["--enable-mixed-chunk"]) as server:
        assert not wanted - set(Traffic(server, "stock prefill").run(wanted))


def test_the_split_can_be_switched_off(tmp_path, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"split_state": false}')
    with start(tmp_path, "gdn", []) as server:
        log = log_of(server.runner.token_to_kv_pool_allocator.state.pool)
        assert log._log.cursors.shape[1] == 4
        assert not HITS - set(Traffic(server, "unsplit").run(HITS))


def test_a_decode_server_cannot_back_up_states_to_the_host_pool(tmp_path):
    """Once SGLang allows this, it needs a mode of its own."""
    options = [*DECODE_SERVER, "--disaggregation-decode-retraction-backup=host_pool"]
    refusal = pytest.raises(ValueError, match="Host-pool retraction does not support Mamba")
    with refusal, start(tmp_path, "mamba", options):
        pass


def test_a_backup_that_includes_the_step_in_flight_is_caught(tmp_path, monkeypatch):
    """Stock SGLang makes such backups, and then decodes that step's token again."""
    monkeypatch.setattr(retraction, "_is_about_to_retract", lambda *arguments: False)
    with start(tmp_path, "mamba", DECODE_SERVER) as server, pytest.raises(WrongOutput):
        DecodeTraffic(server, 0).run(BACKUPS)


@pytest.mark.parametrize("delay", [0, 1])
def test_a_state_tracked_just_after_a_mixed_batch_outlasts_the_next_track(delay, tmp_path):
    """Stock SGLang fails with a delay, as the step past the request's end overwrites that state."""
    with start(tmp_path, "mamba", ["--enable-mixed-chunk"]) as server:
        traffic = Traffic(server, 0)
        first = traffic.request([1, 2, 3, 4, 5], 11, stops=True)
        mixed_in = traffic.request([6], 1, stops=False)  # beside the sixth or seventh token
        follower = traffic.request(traffic.scripts[first.rid].text[:12], 1, stops=False)
        traffic.send([[first], *[[]] * delay, [mixed_in], *[[]] * 16, [follower], []])
        assert traffic.events["mixed batch"] == traffic.events["hit on a decoded state"] == 1


def test_a_state_outlasts_a_track_that_a_mixed_batch_skipped(tmp_path):
    """Stock SGLang keeps the state of 8 tokens, and lets the step at 24 overwrite it."""
    with start(tmp_path, "mamba", ["--enable-mixed-chunk"]) as server:
        traffic = Traffic(server, 0)
        first = traffic.request([1, 2, 3, 4, 5], 19, stops=True)
        mixed_in = traffic.request([6], 1, stops=False)  # beside the sixteenth token
        follower = traffic.request(traffic.scripts[first.rid].text[:12], 1, stops=False)
        traffic.send([[first], *[[]] * 10, [mixed_in], *[[]] * 16, [follower], []])
        assert traffic.events["mixed batch"] == traffic.events["hit on a decoded state"] == 1


@pytest.mark.parametrize("prompt", [6, 7])
def test_a_state_tracked_just_after_a_prefill_outlasts_the_next_track(prompt, tmp_path):
    """Stock SGLang fails with 7 tokens, where the first decode tracks a state."""
    with start(tmp_path, "mamba", []) as server:
        traffic = Traffic(server, 0)
        first = traffic.request([1] * prompt, 16 - prompt, stops=True)
        follower = traffic.request(traffic.scripts[first.rid].text[:12], 1, stops=False)
        traffic.send([[first], *[[]] * 16, [follower], []])
        assert traffic.events["hit on a decoded state"] == 1


@pytest.mark.parametrize(
    ("mode", "duty"),
    [
        # In these two a state arrives from outside. Elsewhere, a prefill would overwrite the harm.
        ("decode server", "forget"),
        ("hicache", "forget"),
        ("mixed chunks", "flush"),
        ("no buffer", "flush"),
        ("decode server", "flush"),
    ],
)
def test_a_log_that_misses_a_duty_is_caught(mode, duty, tmp_path, monkeypatch):
    options, events, client = MODES[mode]
    monkeypatch.setattr(LastingLog, duty, lambda *arguments: None)
    with start(tmp_path, "mamba", options) as server, pytest.raises(WrongOutput):
        client(server, 0).run(ALWAYS | events)


def test_a_layer_that_does_not_wait_for_its_load_is_caught(tmp_path, monkeypatch):
    options, events, client = MODES["hicache"]
    monkeypatch.setattr(LayerDoneCounter, "wait_until", lambda *arguments: None)
    with start(tmp_path, "mamba", options) as server, pytest.raises(WrongOutput, match="in EXTEND"):
        client(server, 0).run(events)


@pytest.mark.parametrize("drafts", [False, True])
def test_a_dropped_tracked_state_is_caught(drafts, tmp_path):
    with start(tmp_path, "mamba", [], drafts) as server:
        states, run_batch = server.cache.temporal, server.scheduler.run_batch

        def run_and_drop(batch):
            is_step, before = batch.forward_mode.is_decode(), states.clone()
            result = run_batch(batch)
            for request in batch.reqs if is_step else ():
                slots = request.kv.mamba_ping_pong_track_buffer
                states[:, slots] = before[:, slots]
            return result

        server.scheduler.run_batch = run_and_drop
        with pytest.raises(WrongOutput, match="in EXTEND"):
            Traffic(server, 0).run(HITS)
