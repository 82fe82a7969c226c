"""An engine core of vLLM's real scheduler and a toy worker, with blocks of a few tokens."""

import copy
import functools
from collections import Counter, deque

from engine_configs import KDA_CONFIG, KIMI, NEMOTRON, QWEN, make_config, mtp, ngram
from toy_pipeline import ToyPipeline
from toy_worker import ToyWorker
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, LONGEST = 8, 96
SMALL_HEADS = {
    KIMI: {"hidden_size": 32, "linear_attn_config": KDA_CONFIG | {"head_dim": 16}},
    QWEN: {"hidden_size": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    NEMOTRON: {"hidden_size": 32, "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16},
}
MODELS = {"gdn": QWEN, "kda": KIMI, "mamba": NEMOTRON}
# What each word of a setup changes. The empty ones name the defaults.
OPTIONS = {
    "decode": {},
    "verify": {"speculative_config": mtp()},
    "sync": {},
    "async": {"async_scheduling": True},
    "async3": {"async_scheduling": True, "async_scheduling_depth": 3},
    "async4": {"async_scheduling": True, "async_scheduling_depth": 4},
    "cached": {},
    "uncached": {"enable_prefix_caching": False},
    "partial": {"prefix_match_unit": 2},  # the cache also hits inside a block
    "deferred": {},
    "unsplit": {"additional_config": {"ebbtide": {"split_state": False}}},
    "pipeline2": {"stages": 2},
    "pipeline3": {"stages": 3},
    "undeferred": {"additional_config": {"ebbtide": {"deferred_state": False}}},
}


def small_config(setup, block=BLOCK, **overrides):
    """`setup` is a model and its options, as in "gdn-verify-async"."""
    family, *words = setup.split("-")
    model = MODELS[family]
    options = {"enable_prefix_caching": True, "hf_overrides": SMALL_HEADS[model]}
    for word in words:
        options |= OPTIONS[word]
    options = copy.deepcopy(options | overrides)  # vLLM writes to some
    is_async = options.pop("async_scheduling", False)
    stages = options.pop("stages", 1)
    if model == NEMOTRON and "partial" in words:
        options["prefix_match_unit"] = 4  # vLLM's prefill needs a unit to hold the conv's history
    if model == KIMI and "verify" in words:
        options["speculative_config"] = ngram()  # Kimi-Linear has no MTP head
    config = make_config(
        model,
        attention_backend="ebbtide",
        dtype="float32",
        max_model_len=LONGEST,
        max_num_seqs=4,
        max_num_batched_tokens=3 * block,
        enable_chunked_prefill=True,
        **options,
    )
    config.scheduler_config.async_scheduling = is_async  # the CPU platform turns it off
    assert (config.max_concurrent_batches > 1) == is_async
    config.parallel_config.pipeline_parallel_size = stages
    if model != KIMI:  # with graphs on, our metadata builders stage the graphs' inputs
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        config.compilation_config.max_cudagraph_capture_size = 16
    cache = config.cache_config
    cache.block_size, cache.mamba_page_size_padded, cache.kv_cache_layout = block, None, "LBHNC"
    cache.mamba_block_size = block if cache.enable_prefix_caching else LONGEST
    return config


def another(config):
    """A copy for a second worker, which registers layers of its own."""
    other = copy.copy(config)
    other.compilation_config = copy.copy(config.compilation_config)
    other.compilation_config.static_forward_context = {}
    return other


class Engine:
    """vLLM's scheduler and a toy worker. `seen` counts the events that a test must have met."""

    def __init__(self, config, seen=None, blocks=34, attention=True, worker=None):
        self.config, self.seen = config, Counter() if seen is None else seen
        self.is_pipeline = config.parallel_config.pipeline_parallel_size > 1
        if worker is None and self.is_pipeline:
            worker = functools.partial(ToyPipeline, another(config))
        self.worker = (worker or ToyWorker)(config, blocks, attention)
        cache = self.worker.cache
        block, unit = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, cache, StructuredOutputManager(config), block_size=block, hash_block_size=unit
        )
        self.hasher = None
        if config.cache_config.enable_prefix_caching:
            digest = get_hash_fn_by_name("sha256")
            kv_cache_utils.init_none_hash(digest)
            self.hasher = kv_cache_utils.get_request_block_hasher(unit, digest)
        self.requests, self.in_flight, self.handed_over = [], deque(), {}

    def add(self, prompt, tokens, name=None, stops=(), transfer=None, sampling=None, **options):
        sampling = SamplingParams(
            temperature=0,
            max_tokens=tokens,
            ignore_eos=True,
            stop_token_ids=list(stops),
            extra_args=transfer and {"kv_transfer_params": transfer},
            **sampling or {},
        )
        name = name or str(len(self.requests))
        request = Request(name, prompt, sampling, None, block_hasher=self.hasher, **options)
        self.requests.append(request)
        self.scheduler.add_request(request)
        return request

    def step(self, accepts=lambda drafts: drafts, drafts=3, pad=False, received=None):
        """`accepts` and `pad` are the worker's. `drafts` are proposed for the next step.
        `received` is what a connector's worker side reports."""
        if self.is_pipeline and self.in_flight and not self.scheduler.should_schedule():
            return self.settle(len(self.in_flight) - 1)
        self.work = work = self.scheduler.schedule()
        log = self.worker.log
        lengths = log and log.lengths.clone()
        self.seen["preemptions"] += len(work.preempted_req_ids or ())
        self.seen["hits"] += sum(new.num_computed_tokens > 0 for new in work.scheduled_new_reqs)
        self.seen["copies"] += len(work.kv_cache_block_copies or ())
        output = self.worker.run(work, accepts, pad)
        output.kv_connector_output = received or output.kv_connector_output
        self.in_flight.append((work, output))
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
        """Gives the scheduler the outputs of all but the newest `in_flight` steps."""
        while len(self.in_flight) > in_flight:
            for batch in self.scheduler.update_from_output(*self.in_flight.popleft()).values():
                self.handed_over |= {x.request_id: x.kv_transfer_params for x in batch.outputs}

    def finish(self, **options):
        for _ in range(4 * LONGEST):
            if self.scheduler.has_unfinished_requests():
                self.step(**options)
        assert not self.scheduler.has_unfinished_requests()

    def extend(self, request, extra):
        """Adds a next turn, which hits whatever states the request has left in the cache."""
        self.add(list(request.all_token_ids) + self.worker.random_text(extra), 1)
