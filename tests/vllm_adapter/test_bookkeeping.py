"""Deferred writes under vLLM's real scheduler and state copies, in random histories."""

import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest
import torch
from engine_configs import KDA_CONFIG, KIMI, NEMOTRON, QWEN, make_config, mtp, ngram
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)
from toy_mamba import scan_on_cpu
from toy_worker import ToyWorker
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.distributed import parallel_state
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker import mamba_utils

from ebbtide import StateLog, deferred_mamba_step
from ebbtide.engines.vllm.layers import delta as delta_layer
from ebbtide.engines.vllm.layers import mamba as mamba_layer
from ebbtide.engines.vllm.layers.served import ServedLayer
from ebbtide.engines.vllm.state_log import model_state
from ebbtide.engines.vllm.state_log import plan as log_plan
from ebbtide.engines.vllm.state_log.rows import LogRows
from ebbtide.ops.delta_batch import delta_batch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("single_rank", "stand_ins")]
BLOCK, LONGEST, CAPACITY = 8, 96, 6
SMALL_HEADS = {
    KIMI: {"hidden_size": 32, "linear_attn_config": KDA_CONFIG | {"head_dim": 16}},
    QWEN: {"hidden_size": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    NEMOTRON: {"hidden_size": 32, "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16},
}
SCENARIOS = {
    "decode": {},
    "decode-async": {"async_scheduling": True},
    "decode-uncached": {"enable_prefix_caching": False},
    "decode-partial-hits": {"prefix_match_unit": 2},
    "verify": {"speculative_config": mtp()},
    "verify-async": {"speculative_config": mtp(), "async_scheduling": True},
    "verify-uncached": {"speculative_config": mtp(), "enable_prefix_caching": False},
    "verify-partial-hits": {"speculative_config": mtp(), "prefix_match_unit": 2},
}


class PassesForGpu(torch.Tensor):
    is_cuda = True


@pytest.fixture
def stand_ins(any_prefill, monkeypatch):
    context = mamba_utils.MambaSpecDecodeGPUContext
    live_blocks = context.compute_aligned_state_indices
    monkeypatch.setattr(
        context,
        "compute_aligned_state_indices",
        lambda self, lengths, rows: live_blocks(self, lengths.as_subclass(PassesForGpu), rows),
    )
    monkeypatch.setattr(mamba_mixer2, "mamba_chunk_scan_combined_varlen", scan_on_cpu)
    monkeypatch.setattr(mamba_utils, "_TEMPORAL_TILES", 1)  # Triton's interpreter is slow
    monkeypatch.setattr(log_plan, "MAX_ENTRIES", CAPACITY)  # shorter than a block
    monkeypatch.setattr(log_plan, "DECODE_SHARE", 0.5)


@pytest.fixture(params=[QWEN, KIMI, NEMOTRON], ids=["gdn", "kda", "mamba"])
def model(request):
    return request.param


@pytest.fixture(params=[QWEN, KIMI], ids=["gdn", "kda"])
def delta_model(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["deferred", "undeferred"])
def deferred(request, mamba_kernels, monkeypatch):
    """Mamba-2 stays on our kernels either way, since vLLM's need a GPU."""
    layer = mamba_layer.EbbtideMambaMixer2
    monkeypatch.setattr(layer, "follow_decision", ServedLayer.follow_decision)
    return request.param


def small_config(model, block=BLOCK, async_scheduling=False, deferred=True, **options):
    defaults = {"enable_prefix_caching": True, "hf_overrides": SMALL_HEADS[model]}
    defaults["additional_config"] = {"ebbtide": {"deferred_state": deferred}}
    if model == NEMOTRON and "prefix_match_unit" in options:
        options["prefix_match_unit"] = 4  # vLLM's prefill needs a unit to hold the conv's history
    if model == KIMI and "speculative_config" in options:
        options["speculative_config"] = ngram()  # it has no MTP head
    config = make_config(
        model,
        attention_backend="ebbtide",
        dtype="float32",
        max_model_len=LONGEST,
        max_num_seqs=4,
        max_num_batched_tokens=3 * block,
        enable_chunked_prefill=True,
        **defaults | options,
    )
    config.scheduler_config.async_scheduling = async_scheduling  # the CPU platform turns it off
    assert (config.max_concurrent_batches > 1) == async_scheduling
    if model != KIMI:  # our builders then stage the inputs of graphs
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        config.compilation_config.max_cudagraph_capture_size = 16
    cache = config.cache_config
    cache.block_size, cache.mamba_page_size_padded, cache.kv_cache_layout = block, None, "LBHNC"
    cache.mamba_block_size = block if cache.enable_prefix_caching else LONGEST
    return config


class Engine:
    """vLLM's scheduler and a toy worker. `seen` counts the events that a test must have met."""

    def __init__(self, config, seen=None, blocks=34, attention=True):
        self.config, self.seen = config, Counter() if seen is None else seen
        config.compilation_config.static_forward_context.clear()
        self.worker = ToyWorker(config, blocks, attention)
        cache = self.worker.cache
        config.cache_config.num_gpu_blocks = cache.num_blocks
        block, unit = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        cache.hash_block_size = unit
        cache.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            cache, config, block, unit
        )
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, cache, StructuredOutputManager(config), block_size=block, hash_block_size=unit
        )
        config.cache_config.hash_block_size = unit
        config.cache_config.cache_hit_alignment_tokens = cache.cache_hit_alignment_tokens
        self.hasher = None
        if config.cache_config.enable_prefix_caching:
            digest = get_hash_fn_by_name("sha256")
            kv_cache_utils.init_none_hash(digest)
            self.hasher = kv_cache_utils.get_request_block_hasher(unit, digest)
        self.requests, self.in_flight = [], deque()

    def add(self, prompt, tokens, name=None, stops=(), **options):
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, stop_token_ids=list(stops))
        name = name or str(len(self.requests))
        request = Request(name, prompt, sampling, None, block_hasher=self.hasher, **options)
        self.requests.append(request)
        self.scheduler.add_request(request)

    def step(self, accepts=lambda drafts: drafts, drafts=3, pad=False):
        work, log = self.scheduler.schedule(), self.worker.log
        lengths = log and log.lengths.clone()
        self.seen["preemptions"] += len(work.preempted_req_ids or ())
        self.seen["hits"] += sum(new.num_computed_tokens > 0 for new in work.scheduled_new_reqs)
        self.seen["copies"] += len(work.kv_cache_block_copies or ())
        self.in_flight.append((work, self.worker.run(work, accepts, pad)))
        if log:
            self.seen["steps far from a boundary"] += not self.worker.state._vllm_copies
            self.seen["write-backs"] += int(((log.lengths < lengths) & (log.lengths > 0)).sum())
        self.settle(self.config.max_concurrent_batches - 1)
        if self.config.speculative_config and not self.config.scheduler_config.async_scheduling:
            names = list(work.num_scheduled_tokens)
            self.scheduler.update_draft_token_ids(
                DraftTokenIds(names, [[1] * drafts for _ in names])
            )

    def settle(self, in_flight=0):
        while len(self.in_flight) > in_flight:
            self.scheduler.update_from_output(*self.in_flight.popleft())

    def finish(self, **options):
        for _ in range(4 * LONGEST):
            if self.scheduler.has_unfinished_requests():
                self.step(**options)
        assert not self.scheduler.has_unfinished_requests()

    def extend(self, request, extra):
        """A next turn, which hits whatever states the request has left in the cache."""
        self.add(list(request.all_token_ids) + self.worker.random_text(extra), 1)


class History(RuleBasedStateMachine):
    def __init__(self, config, seen):
        super().__init__()
        self.engine = Engine(config, seen)
        self.arrive(5, 30)

    def pick(self, index):
        short = [request for request in self.engine.requests if request.num_tokens < 56]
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
        """As before a sleep."""
        self.engine.settle()
        self.engine.scheduler.reset_prefix_cache(reset_running_requests=True)

    @rule(rows=st.integers(1, 4))
    def idle(self, rows):
        worker = self.engine.worker
        before = [x.clone().view(torch.int8) for x in (worker.pages, *worker.log)]
        worker.run_dummy(rows)
        for old, new in zip(before, (worker.pages, *worker.log), strict=True):
            assert torch.equal(old, new.view(torch.int8))


def run_histories(config):
    seen = Counter()
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    options = settings(max_examples=8, stateful_step_count=30, phases=[Phase.generate], **quiet)
    run_state_machine_as_test(seed(1)(lambda: History(config, seen)), settings=options)
    return seen


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_random_histories(model, scenario):
    seen = run_histories(small_config(model, **SCENARIOS[scenario]))
    assert seen["write-backs"]
    assert bool(seen["hits"]) == ("uncached" not in scenario)


def cross_a_boundary_and_return(engine, prompt, accepted, drafts):
    """The last of three steps is cut short, which can move the live block back."""
    engine.add(engine.worker.random_text(prompt), 2 * BLOCK + 2 - prompt)
    engine.step(drafts=drafts)
    engine.step(lambda n: min(n, accepted), drafts=0)
    engine.finish(accepts=lambda n: min(n, accepted), drafts=drafts)
    engine.extend(engine.requests[-1], 2)
    engine.finish()


@pytest.mark.parametrize(("accepted", "drafts"), [(0, 3), (1, 3), (3, 3), (1, 1)])
def test_every_way_to_meet_a_boundary(model, accepted, drafts):
    engine = Engine(small_config(model, **SCENARIOS["verify"]))
    for prompt in range(2 * BLOCK - 5, 2 * BLOCK):
        cross_a_boundary_and_return(engine, prompt, accepted, drafts)
    assert engine.seen["hits"] == 5


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_the_host_sees_every_boundary_coming(model, depth):
    """Blocks are long here, so that many steps skip the copies."""
    ahead = {"async_scheduling": depth > 1, "async_scheduling_depth": max(depth, 2)}
    engine, rng = Engine(small_config(model, 32, **SCENARIOS["verify"], **ahead)), random.Random(0)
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
    """The calls that can write states out. None of them may change a page."""
    names = []

    def watch(name):
        op = getattr(model_state, name)

        def checked(log, states, **arguments):
            before = [pool.clone().view(torch.int8) for pool in states]
            op(log, states, **arguments)
            assert all(map(torch.equal, before, (pool.view(torch.int8) for pool in states)))
            names.append(name)

        monkeypatch.setattr(model_state, name, checked)

    watch("export_states"), watch("flush_log")
    return names


@pytest.mark.parametrize("scenario", ["decode", "verify", "verify-uncached"])
def test_the_first_commit_warms_up_the_writes_at_boundaries(model, scenario, writes):
    engine = Engine(small_config(model, 32, **SCENARIOS[scenario]))
    expected = [] if "uncached" in scenario else ["export_states", "flush_log"]
    engine.add(engine.worker.random_text(6), 12)
    engine.step(), engine.step()
    assert writes == expected
    engine.finish()
    assert writes == expected


@pytest.mark.parametrize("scenario", ["decode", "verify"])
def test_a_prompt_that_passes_a_boundary_writes_out_no_other_state(model, scenario, writes):
    engine = Engine(small_config(model, 32, **SCENARIOS[scenario]))
    engine.add(engine.worker.random_text(3), 12)
    engine.step(), engine.step()
    writes.clear()
    engine.add(engine.worker.random_text(42), 2)
    engine.finish()
    assert not writes


@pytest.mark.parametrize("scenario", ["decode-partial-hits", "verify-partial-hits"])
def test_prompts_in_chunks_of_one_token_are_shared_mid_block(model, scenario):
    engine = Engine(small_config(model, long_prefill_token_threshold=1, **SCENARIOS[scenario]))
    text = engine.worker.random_text(12)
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


@pytest.mark.parametrize("scenario", ["decode", "decode-async", "verify", "verify-async"])
def test_a_prompt_leaves_a_checkpoint(model, scenario):
    engine = Engine(small_config(model, **SCENARIOS[scenario]))
    share_a_checkpoint(engine)
    assert engine.seen["hits"] == 1


@pytest.mark.parametrize("lost", ["conv_state", "state"])
def test_half_a_checkpoint_is_caught(delta_model, lost, monkeypatch):
    def faulty(out, inputs, pools, weights, steps, prompts, *log):
        pool, slots = getattr(pools, lost), prompts.checkpoint_slots
        before = None if slots is None else pool[slots]
        delta_batch(out, inputs, pools, weights, steps, prompts, *log)
        if before is not None:
            pool[slots] = before

    monkeypatch.setattr(delta_layer, "delta_batch", faulty)
    with pytest.raises(AssertionError, match="a wrong state"):
        share_a_checkpoint(Engine(small_config(delta_model)))


@pytest.mark.parametrize("scenario", ["decode", "verify-async"])
def test_a_full_cache_preempts(model, scenario):
    engine = Engine(small_config(model, **SCENARIOS[scenario]), blocks=24)
    for _ in range(4):
        engine.add(engine.worker.random_text(6), 30)
    engine.finish(accepts=lambda n: n // 2)
    assert engine.seen["preemptions"]


def stream(engine):
    for extra in (5, 3, 1, 4):
        engine.add(engine.worker.random_text(extra), 4, name="session", resumable=True)
        for _ in range(5):
            engine.step()


@pytest.mark.parametrize("scenario", ["decode", "decode-async", "decode-uncached"])
def test_streaming_input_resumes_on_its_log(model, scenario):
    engine = Engine(small_config(model, **SCENARIOS[scenario]))
    stream(engine)
    assert len(engine.worker.requests["session"].text) == 26
    assert (engine.seen["hits"], engine.seen["preemptions"]) == (3, 0)


STREAMING = {x: SCENARIOS[x] for x in ("decode-async", "verify-async", "verify-partial-hits")}
STREAMING["deep-uncached"] = SCENARIOS["decode-uncached"] | {
    "async_scheduling": True,
    "async_scheduling_depth": 3,
}


@pytest.mark.parametrize("scenario", STREAMING)
def test_streaming_input_resumes_after_its_last_kept_token(model, scenario, deferred):
    """Answers end at stop tokens, with steps in flight or among accepted drafts. A piece of input
    comes before that, just after it, or once the engine is idle."""
    engine = Engine(small_config(model, deferred=deferred, **STREAMING[scenario]), blocks=64)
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
    assert engine.seen["hits"] or "uncached" in scenario
    scheduler.finish_requests("session", RequestStatus.FINISHED_ABORTED)
    engine.finish()
    assert engine.requests[0].num_output_tokens == 12
    assert scheduler.get_request_counts() == (0, 0)
    assert scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("exemption", ["unselected", "no recurrent layer"])
def test_other_engines_keep_their_blocks_and_their_order(exemption):
    engine = Engine(small_config(QWEN, **SCENARIOS["verify"]))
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
    assert engine.worker.order(work) == ["session", "2"]


@pytest.mark.parametrize("scenario", ["decode", "decode-uncached"])
def test_a_model_without_attention(scenario):
    engine = Engine(small_config(NEMOTRON, **SCENARIOS[scenario]), attention=False)
    for prompt in range(2 * BLOCK - 3, 2 * BLOCK):
        cross_a_boundary_and_return(engine, prompt, 0, 0)
    assert engine.seen["hits"] == (0 if "uncached" in scenario else 3)


@pytest.mark.parametrize("scenario", ["verify", "verify-uncached"])
def test_a_row_without_drafts_keeps_those_that_it_accepted(model, scenario, deferred):
    """vLLM alone sorts it behind a new prompt that is as long as a verify row."""
    engine = Engine(small_config(model, 32, deferred=deferred, **SCENARIOS[scenario]))
    engine.add(engine.worker.random_text(5), 12)
    engine.step(), engine.step(lambda n: 2, drafts=0)
    engine.add(engine.worker.random_text(4), 3)
    engine.finish()
    assert [request.num_output_tokens for request in engine.requests] == [12, 3]
    assert engine.worker.model_runner.decode_query_len == 4


@pytest.mark.parametrize("scenario", ["decode", "decode-uncached", "verify", "verify-uncached"])
def test_a_mamba_graph_reads_the_addresses_that_it_was_captured_with(scenario, monkeypatch):
    engine, calls, op = (
        Engine(small_config(NEMOTRON, **SCENARIOS[scenario])),
        [],
        deferred_mamba_step,
    )
    worker, length = engine.worker, engine.config.num_speculative_tokens + 1

    def note_addresses(*args, **kwargs):
        tensors = [kwargs[name] for name in ("slots", "num_accepted", "log_rows", "arrivals")]
        calls.append([(x.data_ptr(), x.shape, x.stride()) for x in tensors if x is not None])
        return op(*args, **kwargs)

    monkeypatch.setattr(mamba_layer, "deferred_mamba_step", note_addresses)
    worker.run_dummy(3, for_capture=True)
    for _ in range(2):
        engine.add(worker.random_text(length + 1), 20)
    for _ in range(4):
        engine.step(pad=True)
    assert calls == calls[:2] * 4


@pytest.mark.usefixtures("half_states")
def test_every_write_of_a_mamba_state_is_rounded_stochastically(monkeypatch):
    flags = {"enable_mamba_cache_stochastic_rounding": True, "mamba_cache_philox_rounds": 5}
    config = small_config(NEMOTRON, mamba_ssm_cache_dtype="float16", **flags, **SCENARIOS["verify"])
    engine, seeds = Engine(config), {}

    def note_seeds(module, name):
        op = getattr(module, name)

        def noting(*args, **kwargs):
            assert kwargs["philox_rounds"] == 5
            seeds.setdefault(name, []).append(int(kwargs["rand_seed"]))
            return op(*args, **kwargs)

        monkeypatch.setattr(module, name, noting)

    note_seeds(mamba_layer, "deferred_mamba_step")
    note_seeds(model_state, "flush_log")
    note_seeds(model_state, "export_states")
    cross_a_boundary_and_return(engine, 11, 2, 3)
    assert engine.seen["hits"] == 1
    assert [len(set(own)) == len(own) > 1 for own in seeds.values()] == [True] * 3


def test_a_decode_row_that_vllm_sends_to_prefill_is_flushed_first(model):
    """It follows a new prompt of one token, which has no state to decode from."""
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
def test_a_tensor_parallel_rank_logs_its_own_heads(model, rank, monkeypatch):
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=2, rank_in_group=rank))
    engine = Engine(small_config(model, **SCENARIOS["verify"]))
    heads = (engine.worker.log.keys.shape[2], engine.worker.log.updates.shape[2])
    assert heads == (2 if model == KIMI else 1, 2)
    cross_a_boundary_and_return(engine, 11, 2, 3)


def test_tensor_parallel_ranks_each_log_a_lone_mamba_group(monkeypatch):
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=2, rank_in_group=1))
    sizes = SMALL_HEADS[NEMOTRON] | {"n_groups": 1, "mamba_n_groups": 1}
    engine = Engine(small_config(NEMOTRON, hf_overrides=sizes, **SCENARIOS["verify"]))
    assert engine.worker.layers[0].norm.n_groups == 1
    assert (engine.worker.log.keys.shape[2], engine.worker.log.updates.shape[2]) == (1, 2)
    cross_a_boundary_and_return(engine, 11, 2, 3)


@pytest.mark.parametrize("scenario", ["verify", "verify-async", "verify-uncached"])
def test_a_prompt_of_one_token_joins_verifies(model, scenario, deferred):
    engine = Engine(small_config(model, deferred=deferred, **SCENARIOS[scenario]))
    engine.add(engine.worker.random_text(5), 12)
    engine.step(), engine.step()
    engine.add(engine.worker.random_text(1), 6)
    engine.finish()
    assert [request.num_output_tokens for request in engine.requests] == [12, 6]
    assert engine.scheduler.dynamic_sd_lookup is None


FAULTS = {
    "no boundary state": (model_state, "export_states", lambda *a, **k: None),
    "no flush": (model_state, "flush_log", lambda *a, **k: None),
    "vLLM copies the state": (model_state, "_RecurrentStateIsOurs", lambda: None),
    "a row is reused as it is": (StateLog, "clear", lambda *a: None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(model, fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    engine = Engine(small_config(model, **SCENARIOS["verify"]))
    with pytest.raises(AssertionError, match="a wrong state"):  # noqa: PT012
        for prompt in range(2 * BLOCK - 5, 2 * BLOCK):
            cross_a_boundary_and_return(engine, prompt, 3, 3)


def test_running_out_of_rows_is_an_error():
    rows = LogRows(rows=1, request_slots=2)
    rows.add("a", 0)
    with pytest.raises(RuntimeError, match="more requests are running than"):
        rows.add("b", 1)
