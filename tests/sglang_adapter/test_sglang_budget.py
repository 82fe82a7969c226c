"""How SGLang's own configurator divides its memory, with and without the log."""

from types import SimpleNamespace

import pytest
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_context, get_schedule
from test_sglang_bookkeeping import DECODE_SERVER, start

from ebbtide.engines.sglang.state_log import deferral
from ebbtide.engines.sglang.state_log.pool_log import log_of

pytestmark = pytest.mark.slow
MEMORY = 16 << 20


def divide(runner, requests):
    """Has a started runner divide `MEMORY` again, as if no option had fixed its slots."""
    get_context().override(__name__, max_mamba_cache_size=None, max_running_requests=requests)
    configurator = runner.kv_cache_configurator
    left = configurator._handle_max_mamba_cache(MEMORY / 2**30)
    slots = get_schedule().max_mamba_cache_size
    admitted = min(requests, slots // configurator._calculate_mamba_ratio())
    return SimpleNamespace(requests=admitted, slots=slots, kv_bytes=left * 2**30)


@pytest.mark.parametrize(
    ("family", "drafts", "in_transit"), [("gdn", False, 0), ("kda", True, 0), ("mamba", True, 60)]
)
def test_the_log_is_paid_for(family, drafts, in_transit, tmp_path):
    decode_server = [*DECODE_SERVER, f"--disaggregation-decode-extra-slots={in_transit}"]
    with start(tmp_path, family, decode_server if in_transit else [], drafts) as server:
        ours, cache = divide(server.runner, 20 if in_transit else 10_000), server.cache
        log = log_of(server.runner.token_to_kv_pool_allocator.state.pool)
    slot_bytes = sum(x[:, 0].nbytes for x in (cache.temporal, *cache.conv))
    row_bytes = sum(x.nbytes for x in (*log._log, *log._conv_scratch)) / len(log._rows)
    slots, rows = ours.slots + in_transit + 1, ours.requests + in_transit
    assert 0.9 * MEMORY < slots * slot_bytes + rows * row_bytes + ours.kv_bytes <= MEMORY


def test_the_snapshots_memory_goes_to_requests_and_then_to_the_kv_cache(tmp_path):
    """The tiny model's row is large beside its state, so a real model gains more."""
    with start(tmp_path, "mamba", [], drafts=True) as server:
        runner = server.runner
        many, few = divide(runner, 10_000), divide(runner, 20)
        ModelRunner.init_kv_cache_configurator.__wrapped__(runner)
        stock_many, stock_few = divide(runner, 10_000), divide(runner, 20)
    assert many.requests > 1.3 * stock_many.requests
    assert few.slots == stock_few.slots
    assert few.kv_bytes > stock_few.kv_bytes


def test_a_server_with_neither_snapshots_nor_a_log_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(deferral, "adopt", lambda *arguments: "its check failed")
    with (
        pytest.raises(RuntimeError, match=r"its check failed.*deferred_state"),
        start(tmp_path, "gdn", [], drafts=True),
    ):
        pass
