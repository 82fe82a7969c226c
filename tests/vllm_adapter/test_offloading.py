"""Requests that go on from offloaded states, under the soak's kind of traffic.

vLLM's scheduler and the connector's scheduler side are real. The toy worker does the copies, at
random times that the connector allows, and checks every output as it always does.
"""

import random

import pytest
from test_bookkeeping import STEPS, mamba_stays_ours, pairwise  # noqa: F401
from test_connectors import transfer
from toy_core import BLOCK, MODELS, Engine, small_config
from toy_worker import ToyWorker, use_numpy_kernels
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus

pytestmark = pytest.mark.usefixtures("toy_cache", "mamba_stays_ours")
ROUGH_STEPS, BLOCKS = 500, 30
LONGEST_PROMPT, LONGEST_ANSWER = 7 * BLOCK, 30
ONLY_PROMPTS = {"prompts": True, "answers": False}


@pytest.fixture(autouse=True)
def _without_kernels(monkeypatch):
    use_numpy_kernels(monkeypatch)


def block_pairs(job):
    return zip(job.src_spec.block_ids.tolist(), job.dst_spec.block_ids.tolist(), strict=True)


class OffloadingWorker(ToyWorker):
    """A store comes some steps after its own, or at once if its block is about to be reused."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.host, self.stores, self.loads, self.pages_loaded = {}, {}, {}, 0

    def run(self, work, accepts, pad):
        jobs = work.kv_connector_metadata
        due = {n for n in self.stores if self.rng.random() < 0.4} | (jobs.jobs_to_flush or set())
        self.stores |= jobs.store_jobs
        stored = sorted(due & self.stores.keys())
        for n in stored:
            for source, destination in block_pairs(self.stores.pop(n)):
                self.host[destination] = self.pages[source].clone()

        output = super().run(work, accepts, pad)

        self.loads |= jobs.load_jobs
        loaded = {n: self.loads.pop(n) for n in list(self.loads) if self.rng.random() < 0.5}
        for job in loaded.values():
            for source, destination in block_pairs(job):
                self.load(source, destination)
        output.kv_connector_output = KVConnectorOutput(
            finished_recving={job.req_id for job in loaded.values()},
            kv_connector_worker_meta=OffloadingWorkerMetadata(dict.fromkeys([*stored, *loaded], 1)),
        )
        return output

    def load(self, source, destination):
        self.pages[destination] = self.host[source]
        self.pages_loaded += 1


def next_prompt(engine, rng):
    """New text, or a next turn or sibling of a recent request."""
    text, recent = engine.worker.random_text, engine.requests[-12:]
    if not recent or rng.random() < 0.4:
        return text(rng.randint(1, 3 * BLOCK))
    earlier = list(rng.choice(recent).all_token_ids)[:LONGEST_PROMPT]
    return earlier[: rng.choice([len(earlier), rng.randint(1, len(earlier))])] + text(2)


def preempt_all(scheduler):
    """During a load, vLLM preempts every request but refuses to clear its cache."""
    try:
        scheduler.reset_prefix_cache(reset_running_requests=True)
    except RuntimeError as error:
        if "remote KV transfer" not in str(error):
            raise


def serve_rough_traffic(setup):
    setup, _, offloaded = setup.rpartition("-")
    config = small_config(setup)
    config.kv_transfer_config = transfer(
        "OffloadingConnector", cpu_bytes_to_use=2**21, offload_prompt_only=ONLY_PROMPTS[offloaded]
    )
    engine, rng = Engine(config, blocks=BLOCKS, worker=OffloadingWorker), random.Random(0)
    scheduler = engine.scheduler
    for _ in range(ROUGH_STEPS):
        if len(scheduler.waiting) < 3 and rng.random() < 0.4:
            engine.add(next_prompt(engine, rng), rng.randint(1, LONGEST_ANSWER))
        if engine.requests and rng.random() < 0.05:
            victim = rng.choice(engine.requests[-12:])
            scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
        if rng.random() < 0.03:
            preempt_all(scheduler)
        engine.step(lambda drafts: rng.randint(0, drafts), pad=rng.random() < 0.5)
    engine.finish()
    return engine


@pytest.mark.slow
@pairwise(MODELS, STEPS, ["sync", "async"], ONLY_PROMPTS)
def test_requests_go_on_from_offloaded_states(setup):
    engine = serve_rough_traffic(setup)
    assert engine.worker.pages_loaded >= 20
    assert engine.seen["preemptions"] >= 10
    assert engine.seen["write-backs"] >= 1


def test_a_load_that_never_lands_is_caught(monkeypatch):
    monkeypatch.setattr(OffloadingWorker, "load", lambda self, source, destination: None)
    with pytest.raises(AssertionError, match="a wrong state"):
        serve_rough_traffic("gdn-verify-async-prompts")
