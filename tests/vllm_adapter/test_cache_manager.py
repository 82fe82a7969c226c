"""Each call that our cache manager skips is one in which vLLM's would have done nothing."""

import random
from collections import Counter

import pytest
from toy_core import Engine, small_config
from toy_worker import use_numpy_kernels
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

from ebbtide.engines.vllm.cache_manager import SkippingCacheManager

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("toy_cache")]
BLOCK = 24


def state_of(manager):
    pool = manager.block_pool
    parts = [pool, pool.cached_block_hash_to_block, *manager.coordinator.single_type_managers]
    return [repr(vars(part)) for part in parts]


@pytest.fixture
def calls(monkeypatch):
    """Counts calls, and follows each skipped one with vLLM's own, which must change nothing."""
    use_numpy_kernels(monkeypatch)
    counts = Counter()

    def audit(name):
        stock, ours = getattr(KVCacheManager, name), getattr(SkippingCacheManager, name)

        def counted(*args, **kwargs):
            counts[name] += 1
            return stock(*args, **kwargs)

        def audited(manager, *args, **kwargs):
            before = counts[name]
            result = ours(manager, *args, **kwargs)
            if counts[name] == before:
                counts[f"skipped {name}"] += 1
                state = state_of(manager)
                assert stock(manager, *args, **kwargs) is result
                assert state_of(manager) == state
            return result

        monkeypatch.setattr(KVCacheManager, name, counted)
        monkeypatch.setattr(SkippingCacheManager, name, audited)

    audit("allocate_slots")
    audit("cache_blocks")
    return counts


def start(setup, blocks=18):
    """As in a server, a block's hash waits for the tokens that a drafter looks ahead to."""
    engine = Engine(small_config(setup, BLOCK), blocks=blocks)
    if engine.hasher:
        pool = engine.scheduler.kv_cache_manager.block_pool
        unit, lookahead = pool.hash_block_size, pool.num_hash_lookahead_tokens
        engine.hasher = get_request_block_hasher(unit, sha256, lookahead)
    return engine


def run_history(engine, rng, steps):
    for _ in range(steps):
        short = [request for request in engine.requests if request.num_tokens < 56]
        if len(engine.scheduler.requests) < 4 and rng.random() < 0.2:
            earlier = list(rng.choice(short).all_token_ids) if short and rng.random() < 0.5 else []
            text = earlier + engine.worker.random_text(rng.randint(2, 6 if earlier else 30))
            engine.add(text, rng.randint(10, 30))
        if rng.random() < 0.01:
            engine.settle()
            engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        engine.step(lambda drafts: rng.randint(0, drafts), rng.randint(0, 3))


@pytest.mark.parametrize(
    "setup",
    [
        "gdn-decode-async3-partial",
        "gdn-verify-sync-partial",
        "gdn-verify-async-cached-undeferred",
        "mamba-verify-async-uncached",
    ],
)
def test_skipped_calls_would_change_nothing(setup, calls):
    engine = start(setup, blocks=40 if "undeferred" in setup else 18)
    run_history(engine, random.Random(setup), 250)
    assert calls["skipped allocate_slots"] > 30
    assert bool(engine.seen["hits"]) == ("uncached" not in setup)
    assert engine.seen["preemptions"]


def test_a_prompt_in_short_chunks_still_caches_its_end(calls):
    engine = start("gdn-decode-sync-partial")
    engine.scheduler.max_num_scheduled_tokens = 2
    engine.add(engine.worker.random_text(13), 6)
    engine.finish()
    engine.extend(engine.requests[0], 2)
    engine.finish()
    assert engine.seen["hits"] == 1
    assert calls["skipped allocate_slots"]


def test_only_steps_near_the_end_of_a_block_reach_vllm(calls):
    engine = start("gdn-decode-async")
    engine.add(engine.worker.random_text(4), 3 * BLOCK)
    engine.finish()
    assert calls["allocate_slots"] <= 4 * 4
    assert calls["cache_blocks"] <= 4 * 4


def test_other_kinds_of_group_keep_vllms_manager():
    manager = Engine(small_config("gdn-decode")).scheduler.kv_cache_manager
    assert type(manager) is SkippingCacheManager
    manager.__class__ = KVCacheManager
    manager.coordinator.single_type_managers[-1].__class__ = SlidingWindowManager
    SkippingCacheManager.adopt(manager)
    assert type(manager) is KVCacheManager
