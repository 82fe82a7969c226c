"""Drives an in-process vLLM engine core through the events that a deferred state has to survive."""

import itertools
import json
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch

from checkpoints import QWEN
from ebbtide.engines.vllm import startup
from ebbtide.engines.vllm.layers.families import recurrent_layers
from ebbtide.harness import child, probe, vllm_engine
from ebbtide.parity import models
from ebbtide.parity.records import Sample
from ebbtide.parity.text import read_text
from ebbtide.reference.log import CURSOR_WORDS

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
# vLLM's own class, which a module's path makes a stranger's as far as ebbtide can tell.
UNKNOWN_CONNECTOR = "--kv-transfer-config=" + json.dumps(
    {
        "kv_connector": "DecodeBenchConnector",
        "kv_connector_module_path": f"{CONNECTORS}.decode_bench_connector",
        "kv_role": "kv_both",
    }
)


@dataclass
class Job:
    options: list[str]
    workloads: list[str]
    text: list[int]
    selected: bool = True
    model: str = str(QWEN)
    adapter: str | None = None  # a LoRA adapter for every request
    new_weights: str | None = None


@dataclass
class Record:
    samples: list = field(default_factory=list)
    pages: list = field(default_factory=list)  # (a cached prefix, its state in each layer)
    seen: Counter = field(default_factory=Counter)


def speculation(method, drafts=3, **options):
    config = {"method": method, "num_speculative_tokens": drafts, **options}
    return f"--speculative-config={json.dumps(config)}"


def text_for(folder):
    return models.tokenise(str(folder), read_text(None))


def in_child(work, job):
    try:
        return child.run(work, job, print)
    except child.Failure as failure:
        pytest.fail(f"{failure.cause}\n{failure.log}", pytrace=False)


def start(job):
    defaults = {"max_num_seqs": 24, "max_model_len": 2048, "gpu_memory_utilization": 0.02}
    return vllm_engine.start(
        vllm_engine.arguments(job.model, job.options, job.selected, **defaults)
    )


def run(job, announce):
    driver = Driver(start(job), job.text, job)
    records = {}
    for name in job.workloads:
        driver.record = records[name] = Record()
        driver.poison()
        globals()[name](driver)
        driver.finish()
        driver.record.seen["workers with entries"] = sum(driver.in_workers(has_entries))
        driver.record.seen["workers with split states"] = sum(driver.in_workers(has_split_states))
    return records


def run_briefly(job, announce):
    """The start-up table, and the kernels of a short generation."""
    from vllm import SamplingParams

    llm, prompts = start(job), [{"prompt_token_ids": job.text[:20]}] * 3
    config = llm.llm_engine.vllm_config
    if config.model_config.runner_type == "pooling":
        profile = probe.profile(llm, lambda: llm.embed(prompts))
    else:
        sampling = SamplingParams(max_tokens=24, ignore_eos=True, detokenize=False)
        profile = probe.profile(llm, lambda: llm.generate(prompts, sampling))
    parts = {part.name: part for part in startup.parts(config)}
    return parts, profile.launches, config.cache_config.num_gpu_blocks


def logprobs_of(batch, index):
    """vLLM 0.35 keeps log-probabilities with each output, and 0.36 with the batch."""
    if hasattr(batch, "packed_logprobs"):
        return batch.packed_logprobs.slice_request(index).logprobs
    return batch.outputs[index].new_logprobs.logprobs


def log_of(worker):
    layer = next(iter(recurrent_layers(worker.vllm_config).values()), None)
    return getattr(getattr(layer, "log", None), "log", None)


def has_entries(worker):
    log = log_of(worker)
    return log is not None and bool(log.lengths.any())


def has_split_states(worker):
    """A step leaves a nonzero exponent for each row of a state that it splits."""
    log = log_of(worker)
    return log is not None and bool(log.cursors[:, CURSOR_WORDS:].any())


@torch.inference_mode()
def fill_with_nan(worker):
    unused = [layer.kv_cache[1][1:] for layer in recurrent_layers(worker.vllm_config).values()]
    for memory in unused + list((log_of(worker) or [None])[:-1]):
        memory.fill_(torch.nan)


class Driver:
    """`layers` and `log` are empty where the workers are other processes."""

    def __init__(self, llm, text, job=None):
        self.client, self.text, self.job = llm.llm_engine.engine_core, text, job
        self.core = self.client.engine_core
        self.scheduler, self.config = self.core.scheduler, self.core.vllm_config
        self.layers = recurrent_layers(self.config)
        self.log = log_of(self.core)
        self.block = self.scheduler.block_size
        self.rng, self.names = random.Random(0), map(str, itertools.count())
        self.requests, self.samples = {}, {}

    def in_workers(self, method, **arguments):
        return self.core.model_executor.collective_rpc(method, kwargs=arguments)

    def poison(self):
        """With nothing running and nothing cached, no state or entry is in use."""
        assert self.core.reset_prefix_cache()
        self.in_workers(fill_with_nan)

    def stretch(self, length):
        start = self.rng.randrange(len(self.text) - length)
        return self.text[start : start + length]

    def request(self, name, prompt, tokens, stops=(), **options):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest
        from vllm.v1.request import Request

        sampling = SamplingParams(
            max_tokens=tokens,
            ignore_eos=True,
            stop_token_ids=list(stops),
            logprobs=0,
            seed=self.rng.getrandbits(31),
        )
        if self.job and self.job.adapter:
            options["lora_request"] = LoRARequest("adapter", 1, self.job.adapter)
        hasher = self.core.request_block_hasher
        return Request(name, list(prompt), sampling, None, block_hasher=hasher, **options)

    def add(self, prompt, tokens, name=None, earlier=(), **options):
        name = name or next(self.names)
        self.samples[name] = Sample([*earlier, *prompt], [], [])
        self.record.samples.append(self.samples[name])
        self.requests[name] = self.request(name, prompt, tokens, **options)
        self.core.add_request(self.requests[name])
        return name

    def text_of(self, name):
        return self.samples[name].prompt + self.samples[name].tokens

    def step(self, count=1):
        for _ in range(count):
            before = self.log and self.log.lengths.clone()
            batch = self.client.get_output()
            for index, output in enumerate(batch.outputs):
                sample, tokens = self.samples[output.request_id], output.new_token_ids
                if tokens:
                    self.record.seen[f"steps of {len(tokens)}"] += 1
                    sample.tokens.extend(tokens)
                    sample.logprobs.extend(logprobs_of(batch, index)[: len(tokens), 0].tolist())
            if self.log:
                now = self.log.lengths
                self.record.seen["write-backs"] += int(((now < before) & (now > 0)).sum())

    def finish(self):
        while self.scheduler.has_requests() or self.core.batch_queue:
            self.step()
        requests, self.requests = self.requests.values(), {}
        self.record.seen["preemptions"] += sum(request.num_preemptions for request in requests)

    def _cached(self, text):
        return self.scheduler.kv_cache_manager.get_computed_blocks(self.request("lookup", text, 1))

    def cached_length(self, text):
        return self._cached(text)[1]

    def keep_cached_page(self, text):
        """Records the states that a request for `text` would start from; gives their position."""
        blocks, length, _ = self._cached(text)
        if length and self.layers:
            groups = zip(self.scheduler.kv_cache_config.kv_cache_groups, blocks.blocks, strict=True)
            slots = {name: own[-1].block_id for group, own in groups for name in group.layer_names}
            states = [layer.kv_cache[1][slots[name]] for name, layer in self.layers.items()]
            self.record.pages.append((text[:length], torch.stack(states).cpu()))
        return length

    def expect_entries(self):
        assert self.log is None or self.log.lengths.any()


def boundaries(driver):
    """Answers cross a block boundary at every offset, and next turns start from that block."""
    for offsets in (range(1, 9), range(9, 17), range(17, 25)):
        names = [driver.add(driver.stretch(driver.block - n), n + 10) for n in offsets]
        driver.finish()
        turns = [driver.text_of(name) + driver.stretch(3) for name in names]
        driver.record.seen["hits"] += sum(driver.keep_cached_page(t) == driver.block for t in turns)
        for turn in turns:
            driver.add(turn, 24)
        driver.finish()


def last_steps(driver):
    """Lone requests finish in the step that ends a block, and next turns start from that block."""
    for before, past in itertools.product(range(3, 9), (1, 2)):
        name = driver.add(driver.stretch(driver.block - before), before + past)
        driver.finish()
        turn = driver.text_of(name) + driver.stretch(3)
        driver.record.seen["hits"] += driver.cached_length(turn) == driver.block
        driver.add(turn, 20)
        driver.finish()


def offloading(driver):
    """Next turns start from states that only the connector still has, of prompts and of answers."""
    connector, loaded = driver.scheduler.connector, set()
    lookup = connector.get_num_new_matched_tokens

    def counting(request, computed):
        tokens, is_async = lookup(request, computed)
        if tokens:
            loaded.add(request.request_id)
        return tokens, is_async

    connector.get_num_new_matched_tokens = counting
    lengths = [driver.block + offset for offset in (-20, -9, -3, -1, 0, 1, 2, 5, 17, 40, 41, 77)]
    names = [driver.add(driver.stretch(length), 40) for length in lengths]
    driver.finish()
    driver.poison()
    for name in names:
        driver.add(driver.text_of(name) + driver.stretch(3), 40)
    driver.finish()
    driver.record.seen["hits from the connector"] = len(loaded)


def new_weights(driver):
    """Requests are under way at the sleep. Only those after it count."""
    for length in range(40, 48):
        driver.add(driver.stretch(length), 120)
    driver.step(7)
    driver.expect_entries()
    driver.core.abort_requests(list(driver.requests))
    driver.finish()
    driver.core.sleep(2)
    driver.core.wake_up()
    driver.in_workers("reload_weights", weights_path=driver.job.new_weights)
    driver.record.samples.clear()
    boundaries(driver)


def checkpoints(driver):
    """Prompts pass a block boundary inside one prefill, and siblings start from its checkpoint."""
    driver.add(driver.stretch(20), 60)  # a row that decodes beside them
    driver.step(2)
    stems = [driver.stretch(blocks * driver.block + n) for blocks in (1, 2) for n in (9, 40, 77)]
    for stem in stems:
        driver.add(stem, 30)
    driver.finish()
    for stem in stems:
        sibling = stem[:-2] + driver.stretch(3)
        driver.record.seen["hits"] += driver.keep_cached_page(sibling) > len(stem) - driver.block
        driver.add(sibling, 200)


def one_token_chunks(driver):
    """Prompts run as steps, and siblings then share their states in the middle of a block."""
    scheduling = driver.scheduler.scheduler_config
    stems = [driver.stretch(length) for length in (32, 33, 34, 47, 48, 49)]
    scheduling.long_prefill_token_threshold = 1
    for stem in stems:
        driver.add(stem, 20)
    driver.finish()
    scheduling.long_prefill_token_threshold = 0
    for stem in stems:
        driver.record.seen["hits"] += driver.keep_cached_page(stem + driver.stretch(2)) > 0
        for extra in (1, 2, 20):
            driver.add(stem + driver.stretch(extra), 40)


def long_answers(driver):
    for length in range(20, 28):
        driver.add(driver.stretch(length), 2 * driver.block + 40)


def _with_acceptance(driver, rate):
    runner = driver.core.model_executor.driver_worker.model_runner
    with torch.inference_mode():
        runner.rejection_sampler.synthetic_conditional_rates.fill_(rate)
    for length in range(20, 28):
        driver.add(driver.stretch(length), driver.block + 40)


def all_accepted(driver):
    _with_acceptance(driver, 1)


def none_accepted(driver):
    _with_acceptance(driver, 0)


def arrivals(driver):
    """Prefills join running decodes, rows change places, and graphs are padded."""
    for _ in range(48):
        driver.add(driver.stretch(driver.rng.randint(16, 400)), driver.rng.randint(5, 90))
        driver.step(driver.rng.randint(0, 3))


def interruptions(driver):
    """Aborts, preemption and an idle rank's dummy batch, each while entries are pending."""
    for _ in range(3):
        names = [driver.add(driver.stretch(40 + n), 80) for n in range(10)]
        driver.step(7)
        driver.expect_entries()
        driver.core.abort_requests(names[::2])
        for _ in range(5):
            driver.add(driver.stretch(30), 60)
        driver.step(5)
        driver.core.execute_dummy_batch()
        driver.step(3)
        driver.core.reset_prefix_cache(reset_running_requests=True)
        driver.finish()


def sleep(driver):
    for length in range(40, 52):
        driver.add(driver.stretch(length), 120)
    driver.step(7)
    driver.expect_entries()
    driver.core.sleep(1, "keep")
    driver.core.wake_up()


def crowding(driver):
    """More requests than the cache has blocks for."""
    for _ in range(24):
        driver.add(driver.stretch(driver.block - 30), 100)


def streaming(driver):
    """Each new piece of input resumes on a live state. vLLM drops the last token sampled."""
    names = [driver.add(driver.stretch(30), 11, resumable=True) for _ in range(8)]
    for piece in (1, 9, 2, 30, 1, 17):
        driver.step(14)
        driver.expect_entries()
        for name in names:
            assert len(driver.samples[name].tokens) == 11
            earlier = driver.text_of(name)[:-1]
            driver.add(driver.stretch(piece), 11, name, earlier, resumable=True)
    driver.step(14)
    driver.core.abort_requests(names)


def streaming_to_stops(driver):
    """Answers end at stop tokens, so with a step in flight or among accepted drafts."""
    stops = [token for token, _ in Counter(driver.text).most_common(8)]
    lengths = (30, driver.block - 40) * 6
    names = [driver.add(driver.stretch(n), 24, stops=stops, resumable=True) for n in lengths]
    for piece in (1, 9, 2, 30, 4, 17, None):
        while driver.scheduler.num_waiting_for_streaming_input < len(names):
            driver.step()
        for name in names if piece else ():
            *earlier, last = driver.text_of(name)
            driver.record.seen["stops"] += last in stops
            driver.add(driver.stretch(piece), 24, name, earlier, stops=stops, resumable=True)
    driver.core.abort_requests(names)


def rows_without_drafts(driver):
    """Rows lose their drafts just as a prompt arrives that is as long as a verify."""
    names = [driver.add(driver.stretch(30), 100) for _ in range(8)]
    driver.step(2)
    for _ in range(10):
        lengths = [len(driver.text_of(name)) for name in names]
        driver.step()
        for name, length in zip(names, lengths, strict=True):
            driver.record.seen["after accepted drafts"] += len(driver.text_of(name)) > length + 1
            driver.requests[name].spec_token_ids = []
        driver.add(driver.stretch(driver.config.num_speculative_tokens + 1), 2)
        driver.step()
