"""Deferred writes under vLLM's real scheduler and state copies, in random histories."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from allpairspy import AllPairs
from engine_configs import NEMOTRON
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)
from toy_core import BLOCK, MODELS, SMALL_HEADS, Engine, small_config
from toy_worker import use_numpy_kernels
from vllm.distributed import parallel_state
from vllm.v1.request import RequestStatus

from ebbtide import StateLog, flush_log
from ebbtide.engines.vllm.layers import delta as delta_layer
from ebbtide.engines.vllm.layers import mamba as mamba_layer
from ebbtide.engines.vllm.layers.served import ServedLayer
from ebbtide.engines.vllm.state_log import copies, pages
from ebbtide.engines.vllm.state_log.rows import LogRows
from ebbtide.ops.delta_batch import delta_batch
from ebbtide.ops.mamba_batch import mamba_batch
from ebbtide.reference import planes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("toy_cache")]
STEPS, SCHEDULING = ["decode", "verify"], ["sync", "async"]
CACHES, WRITES = ["cached", "uncached"], ["deferred", "undeferred"]


def pairwise(*choices, also=()):
    """Gives a test setups in which every two words of different choices meet, and those in `also`.

    The first choice is the model. toy_core.OPTIONS says what the other words mean.
    """
    choices = [list(words) for words in choices]
    rows = list(AllPairs(choices))
    for a, b in itertools.combinations(range(len(choices)), 2):
        assert len({(row[a], row[b]) for row in rows}) == len(choices[a]) * len(choices[b])
    return pytest.mark.parametrize("setup", dict.fromkeys([*map("-".join, rows), *also]))


each_model = pytest.mark.parametrize("model", MODELS)


@pytest.fixture(autouse=True)
def _numpy_kernels(monkeypatch):
    use_numpy_kernels(monkeypatch)


@pytest.fixture
def mamba_stays_ours(mamba_kernels, monkeypatch):
    """Keeps Mamba-2 on our kernels when writes aren't deferred, since vLLM's need a GPU."""
    layer = mamba_layer.EbbtideMambaMixer2
    monkeypatch.setattr(layer, "follow_decision", ServedLayer.follow_decision)


class History(RuleBasedStateMachine):
    def __init__(self, config, seen):
        super().__init__()
        self.engine = Engine(config, seen)
        self.arrive(5, 30)

    def teardown(self):
        """A cached state is checked only by a request that starts from it, so each history ends
        with a next turn for its longest request."""
        if not self.engine.is_pipeline:  # which never drains with a request in flight
            self.engine.settle()
        self.engine.extend(max(self.short_requests(), key=lambda request: request.num_tokens), 2)
        self.run_with_all_accepted(3)

    def short_requests(self):
        """The requests that a next turn can continue within the model's length."""
        return [request for request in self.engine.requests if request.num_tokens < 56]

    def pick(self, index):
        short = self.short_requests()
        return short[index % len(short)]

    @rule(prompt=st.integers(2, 20), tokens=st.integers(1, 30))
    def arrive(self, prompt, tokens):
        self.engine.add(self.engine.worker.random_text(prompt), tokens)

    @rule(which=st.integers(0, 99), cut=st.integers(0, 9), extra=st.integers(1, 3))
    def follow_up(self, which, cut, extra):
        text = list(self.pick(which).all_token_ids)
        self.engine.add(text[: max(1, len(text) - cut)] + self.engine.worker.random_text(extra), 12)

    @rule(rng=st.randoms(), steps=st.integers(2, 6))
    def run(self, rng, steps):
        for _ in range(steps):
            self.engine.step(lambda n: rng.randint(0, n), rng.randint(0, 3), rng.random() < 0.5)

    @rule(drafts=st.integers(0, 3))
    def run_with_all_accepted(self, drafts):
        for _ in range(3):
            self.engine.step(drafts=drafts)

    @rule(which=st.integers(0, 99))
    def abort(self, which):
        name = self.pick(which).request_id
        self.engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    @precondition(lambda self: self.engine.scheduler.running)
    @rule()
    def preempt_all(self):
        """vLLM does this before it sleeps."""
        self.engine.settle()
        self.engine.scheduler.reset_prefix_cache(reset_running_requests=True)

    @rule(rows=st.integers(1, 4), in_graph=st.booleans())
    def idle(self, rows, in_graph):
        worker = self.engine.worker
        memory = [x for stage in worker.stages for x in (stage.pages, *stage.log)]
        before = [x.clone().view(torch.int8) for x in memory]
        worker.run_dummy(rows, in_graph)
        for old, new in zip(before, memory, strict=True):
            assert torch.equal(old, new.view(torch.int8))


def check_random_histories(setup, examples):
    """Draws `examples` histories at a time, until they have met write-backs and cache hits."""
    config, seen = small_config(setup), Counter()
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    options = settings(
        max_examples=examples, stateful_step_count=30, phases=[Phase.generate], **quiet
    )
    caches = "uncached" not in setup
    for draw in range(8):
        histories = seed(f"{setup}-{draw}")(lambda: History(config, seen))
        run_state_machine_as_test(histories, settings=options)
        if seen["write-backs"] and (seen["hits"] or not caches):
            break
    assert seen["write-backs"]
    assert bool(seen["hits"]) == caches


@pairwise(MODELS, STEPS, SCHEDULING, [*CACHES, "partial"], also=["gdn-verify-unsplit"])
def test_random_histories(setup):
    check_random_histories(setup, examples=12)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU can't split such small heads")
@each_model
def test_a_page_that_stays_split_is_caught(model, monkeypatch):
    """The block that ends gets the right values, in the split layout."""

    def faulty(log, states, **arguments):
        flush_log(log, states, **arguments)
        for layer, pool in enumerate(states):
            for slot in arguments["slots"][layer][arguments["log_rows"] >= 0]:
                planes.split(pool[slot], torch.empty(pool.shape[1:3]).byte(), pool[slot].clone())

    engine = Engine(small_config(model))
    cross_a_boundary_and_return(engine, 2 * BLOCK - 3, 0, 0)
    assert engine.worker.log.cursors.shape[1] > 4  # it has room for exponents
    monkeypatch.setattr(pages, "flush_log", faulty)
    with pytest.raises(AssertionError, match="a wrong state"):
        cross_a_boundary_and_return(engine, 2 * BLOCK - 3, 0, 0)


def cross_a_boundary_and_return(engine, prompt, accepted, drafts):
    """The last of three steps is cut short, which can move the live block back."""
    engine.add(engine.worker.random_text(prompt), 2 * BLOCK + 2 - prompt)
    engine.step(drafts=drafts)
    engine.step(lambda n: min(n, accepted), drafts=0)
    engine.finish(accepts=lambda n: min(n, accepted), drafts=drafts)
    engine.extend(engine.requests[-1], 2)
    engine.finish()


@pytest.mark.parametrize(("accepted", "drafts"), [(0, 3), (1, 3), (3, 3), (1, 1)])
@each_model
def test_every_way_to_meet_a_boundary(model, accepted, drafts):
    engine = Engine(small_config(f"{model}-verify"))
    for prompt in range(2 * BLOCK - 5, 2 * BLOCK):
        cross_a_boundary_and_return(engine, prompt, accepted, drafts)
    assert engine.seen["hits"] == 5


@pairwise(MODELS, ["verify"], [*SCHEDULING, "async4"])
def test_the_host_sees_every_boundary_coming(setup):
    """Blocks are long here, so that many steps skip the copies."""
    engine, rng = Engine(small_config(setup, 32)), random.Random(0)
    policies = [lambda n: 0, lambda n: n, lambda n: min(n, 1), lambda n: rng.randint(0, n)]
    for prompt, accepts in zip(range(18, 26), policies * 2, strict=True):
        engine.add(engine.worker.random_text(prompt), 44 - prompt)
        while engine.scheduler.has_unfinished_requests():
            engine.step(accepts, rng.choice([0, 3, 3]))
        engine.extend(engine.requests[-1], 2)
        engine.finish()
    assert engine.seen["hits"] == 8
    assert engine.seen["steps far from a boundary"] > 8


@pytest.fixture
def writes(monkeypatch):
    """Lists the calls that can write states out, and checks that none changes a page."""
    names = []

    def watch(name):
        op = getattr(pages, name)

        def checked(log, states, **arguments):
            before = [pool.clone().view(torch.int8) for pool in states]
            op(log, states, **arguments)
            assert all(map(torch.equal, before, (pool.view(torch.int8) for pool in states)))
            names.append(name)

        monkeypatch.setattr(pages, name, checked)

    watch("export_states"), watch("flush_log")
    return names


@pairwise(MODELS, STEPS, CACHES)
def test_the_first_commit_warms_up_the_writes_at_boundaries(setup, writes):
    engine = Engine(small_config(setup, 32))
    expected = [] if "uncached" in setup else ["export_states", "flush_log"]
    engine.add(engine.worker.random_text(6), 12)
    engine.step(), engine.step()
    assert writes == expected
    engine.finish()
    assert writes == expected


@pairwise(MODELS, STEPS)
def test_a_prompt_that_passes_a_boundary_writes_out_no_other_state(setup, writes):
    engine = Engine(small_config(setup, 32))
    engine.add(engine.worker.random_text(3), 12)
    engine.step(), engine.step()
    writes.clear()
    engine.add(engine.worker.random_text(42), 2)
    engine.finish()
    assert not writes


@pairwise(MODELS, STEPS, ["partial"])
def test_prompts_in_chunks_of_one_token_are_shared_mid_block(setup):
    engine = Engine(small_config(setup, long_prefill_token_threshold=1))
    text = engine.worker.random_text(12)
    engine.add(engine.worker.random_text(1), 16)  # vLLM doesn't chunk a prompt that runs alone.
    engine.add(text, 3)
    engine.finish()
    for _ in range(2):
        engine.add(text + engine.worker.random_text(2), 2)
    engine.finish()
    assert engine.seen["hits"] == 2
    assert engine.seen["copies"] >= 2


def share_a_checkpoint(engine):
    """A prompt runs in one piece, beside a step, and a sibling starts from inside it."""
    engine.add(engine.worker.random_text(3), 8)
    engine.step()
    text = engine.worker.random_text(2 * BLOCK + 3)
    engine.add(text, 1)
    engine.step()
    assert engine.worker.requests["1"].text[len(text) :]
    engine.finish()
    engine.add(text[:-1] + engine.worker.random_text(2), 2)
    engine.finish()


@pairwise(MODELS, STEPS, SCHEDULING)
def test_a_prompt_leaves_a_checkpoint(setup):
    engine = Engine(small_config(setup))
    share_a_checkpoint(engine)
    assert engine.seen["hits"] == 1


@pytest.mark.parametrize("lost", ["conv_state", "state"])
@pytest.mark.parametrize("model", ["gdn", "kda"])
def test_half_a_checkpoint_is_caught(model, lost, monkeypatch):
    def faulty(out, inputs, pools, weights, steps, prompts, *log):
        pool, slots = getattr(pools, lost), prompts.checkpoint_slots
        before = None if slots is None else pool[slots]
        delta_batch(out, inputs, pools, weights, steps, prompts, *log)
        if before is not None:
            pool[slots] = before

    monkeypatch.setattr(delta_layer, "delta_batch", faulty)
    with pytest.raises(AssertionError, match="a wrong state"):
        share_a_checkpoint(Engine(small_config(model)))


@pairwise(MODELS, ["decode", "verify-async"])
def test_a_full_cache_preempts(setup):
    engine = Engine(small_config(setup), blocks=24)
    for _ in range(4):
        engine.add(engine.worker.random_text(6), 30)
    engine.finish(accepts=lambda n: n // 2)
    assert engine.seen["preemptions"]


def stream(engine):
    for extra in (5, 3, 1, 4):
        engine.add(engine.worker.random_text(extra), 4, name="session", resumable=True)
        for _ in range(5):
            engine.step()


@pairwise(MODELS, SCHEDULING, CACHES)
def test_streaming_input_resumes_on_its_log(setup):
    engine = Engine(small_config(setup))
    stream(engine)
    assert len(engine.worker.requests["session"].text) == 26
    assert (engine.seen["hits"], engine.seen["preemptions"]) == (3, 0)


@pytest.mark.usefixtures("mamba_stays_ours")
@pairwise(MODELS, ["async", "verify-async", "verify-partial", "async3-uncached"], WRITES)
def test_streaming_input_resumes_after_its_last_kept_token(setup):
    """Answers end at stop tokens, with steps in flight or among accepted drafts. A piece of input
    comes before that, just after it, or once the engine is idle."""
    engine = Engine(small_config(setup), blocks=64)
    rng, scheduler = random.Random(0), engine.scheduler

    def send(length):
        engine.add(engine.worker.random_text(length), 7, "session", range(1, 20), resumable=True)

    engine.add(engine.worker.random_text(3), 12)
    for lengths, idles in [((5,), 0), ((1,), 3), ((4, 2), 0), ((9,), 3), ((1, 1), 0)]:
        for length in lengths:
            send(length)
        while not scheduler.num_waiting_for_streaming_input:
            engine.step(lambda n: rng.randint(0, n))
        for _ in range(idles):
            engine.step()
    session = scheduler.requests["session"]
    assert engine.worker.requests["session"].prompt == session.num_prompt_tokens > 23
    assert engine.seen["preemptions"]
    assert engine.seen["hits"] or "uncached" in setup
    scheduler.finish_requests("session", RequestStatus.FINISHED_ABORTED)
    engine.finish()
    assert engine.requests[0].num_output_tokens == 12
    assert scheduler.get_request_counts() == (0, 0)
    assert scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("exemption", ["unselected", "no recurrent layer"])
def test_other_engines_keep_their_blocks_and_their_order(exemption):
    engine = Engine(small_config("gdn-verify"))
    if exemption == "unselected":
        engine.config.additional_config = {}
    else:
        engine.scheduler.has_mamba_layers, engine.worker.model_runner.model_state = False, None
    engine.add([1, 2, 3], 1, "session", resumable=True)
    engine.step()
    engine.add([4, 5, 6, 7], 1, "session", resumable=True)
    engine.add([8, 9], 1)
    assert engine.requests[0].num_computed_tokens == 3
    work = engine.scheduler.schedule()
    engine.worker.update(work)
    work.num_scheduled_tokens["2"] = 1
    assert engine.worker.sort_rows(work)[0].req_ids == ["session", "2"]


@pairwise(["mamba"], CACHES)
def test_a_model_without_attention(setup):
    engine = Engine(small_config(setup), attention=False)
    for prompt in range(2 * BLOCK - 3, 2 * BLOCK):
        cross_a_boundary_and_return(engine, prompt, 0, 0)
    assert engine.seen["hits"] == (0 if "uncached" in setup else 3)


# Only Mamba-2 takes every row after a prompt for a prefill, so it gets all four combinations.
EVERY_MAMBA_VERIFY = [f"mamba-verify-{cache}-{writes}" for cache in CACHES for writes in WRITES]


@pytest.mark.usefixtures("mamba_stays_ours")
@pairwise(MODELS, ["verify"], CACHES, WRITES, also=EVERY_MAMBA_VERIFY)
def test_a_row_without_drafts_keeps_those_that_it_accepted(setup):
    """Stock vLLM sorts such a row behind a new prompt that is as long as a verify row."""
    engine = Engine(small_config(setup, 32))
    engine.add(engine.worker.random_text(5), 12)
    engine.step(), engine.step(lambda n: 2, drafts=0)
    engine.add(engine.worker.random_text(4), 3)
    engine.finish()
    assert [request.num_output_tokens for request in engine.requests] == [12, 3]
    assert engine.worker.model_runner.decode_query_len == 4


@pairwise(["mamba"], STEPS, CACHES)
def test_a_mamba_graph_reads_the_addresses_that_it_was_captured_with(setup, monkeypatch):
    engine, calls = Engine(small_config(setup)), []
    worker, length = engine.worker, engine.config.num_speculative_tokens + 1

    def note_addresses(*args):
        steps, (log_rows, arrivals) = args[4], args[-2:]
        if steps.slots is not None:
            tensors = steps.slots, steps.num_accepted, log_rows, arrivals
            calls.append([(x.data_ptr(), x.shape, x.stride()) for x in tensors if x is not None])
        mamba_batch(*args)

    monkeypatch.setattr(mamba_layer, "mamba_batch", note_addresses)
    worker.run_dummy(3, in_graph=True)
    for _ in range(2):
        engine.add(worker.random_text(length + 1), 20)
    for _ in range(4):
        engine.step(pad=True)
    assert calls == calls[:2] * 4


@pytest.mark.usefixtures("half_states")
def test_every_write_of_a_mamba_state_is_rounded_stochastically(monkeypatch):
    flags = {"enable_mamba_cache_stochastic_rounding": True, "mamba_cache_philox_rounds": 5}
    config = small_config("mamba-verify", mamba_ssm_cache_dtype="float16", **flags)
    engine, seeds = Engine(config), {}

    def note_seeds(module, name):
        op = getattr(module, name)

        def noting(*args, **kwargs):
            is_only_prefill = name == "mamba_batch" and args[4].slots is None
            if not is_only_prefill:  # which rounds to nearest, as vLLM's does
                assert kwargs["philox_rounds"] == 5
                seeds.setdefault(name, []).append(int(kwargs["rand_seed"]))
            return op(*args, **kwargs)

        monkeypatch.setattr(module, name, noting)

    note_seeds(mamba_layer, "mamba_batch")
    note_seeds(pages, "flush_log")
    note_seeds(pages, "export_states")
    cross_a_boundary_and_return(engine, 11, 2, 3)
    assert engine.seen["hits"] == 1
    assert [len(set(own)) == len(own) > 1 for own in seeds.values()] == [True] * 3


@each_model
def test_a_decode_row_that_vllm_sends_to_prefill_is_flushed_first(model):
    """The row follows a new prompt of one token, which has no state to decode from."""
    engine = Engine(small_config(model))
    engine.add([1, 2], 6)
    engine.step(), engine.step()
    assert engine.worker.log.lengths.any()
    engine.add([3], 3)
    work = engine.scheduler.schedule()
    work.num_scheduled_tokens = dict(reversed(work.num_scheduled_tokens.items()))
    engine.worker.run(work, lambda drafts: 0, pad=False)
    assert not engine.worker.log.lengths.any()


@pytest.mark.parametrize("rank", [0, 1])
@each_model
def test_a_tensor_parallel_rank_logs_its_own_heads(model, rank, monkeypatch):
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=2, rank_in_group=rank))
    engine = Engine(small_config(f"{model}-verify"))
    heads = (engine.worker.log.keys.shape[2], engine.worker.log.updates.shape[2])
    assert heads == (2 if model == "kda" else 1, 2)
    cross_a_boundary_and_return(engine, 11, 2, 3)


def test_tensor_parallel_ranks_each_log_a_lone_mamba_group(monkeypatch):
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=2, rank_in_group=1))
    sizes = SMALL_HEADS[NEMOTRON] | {"n_groups": 1, "mamba_n_groups": 1}
    engine = Engine(small_config("mamba-verify", hf_overrides=sizes))
    assert engine.worker.model.layers[0].norm.n_groups == 1
    assert (engine.worker.log.keys.shape[2], engine.worker.log.updates.shape[2]) == (1, 2)
    cross_a_boundary_and_return(engine, 11, 2, 3)


@pytest.mark.usefixtures("mamba_stays_ours")
@pairwise(MODELS, ["verify"], SCHEDULING, CACHES, WRITES)
def test_a_prompt_of_one_token_joins_verifies(setup):
    engine = Engine(small_config(setup))
    engine.add(engine.worker.random_text(5), 12)
    engine.step(), engine.step()
    engine.add(engine.worker.random_text(1), 6)
    engine.finish()
    assert [request.num_output_tokens for request in engine.requests] == [12, 6]
    assert engine.scheduler.dynamic_sd_lookup is None


FAULTS = {
    "no boundary state": (pages, "export_states", lambda *a, **k: None),
    "no flush": (pages, "flush_log", lambda *a, **k: None),
    "vLLM copies the state": (copies, "ConvOnlyCopies", lambda: None),
    "a row is reused as it is": (StateLog, "clear", lambda *a: None),
}


@pytest.mark.parametrize("fault", FAULTS)
@each_model
def test_a_planted_fault_is_caught(model, fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    engine = Engine(small_config(f"{model}-verify"))
    with pytest.raises(AssertionError, match="a wrong state"):  # noqa: PT012
        for prompt in range(2 * BLOCK - 5, 2 * BLOCK):
            cross_a_boundary_and_return(engine, prompt, 3, 3)


def test_running_out_of_rows_is_an_error():
    rows = LogRows(rows=1, request_slots=2)
    rows.add("a", 0)
    with pytest.raises(RuntimeError, match="more requests are running than"):
        rows.add("b", 1)
