"""The toy worker against a trace of vLLM's real model runner, recorded on the same scheduler."""

import copy
import dataclasses
import functools
import inspect

import numpy as np
import pytest
import torch
from real_worker import RealEarlyStage, RealWorker, stub_the_gpu
from toy_core import BLOCK, Engine, another, small_config
from toy_engine import ON_CPU
from toy_pipeline import EarlyStage, ToyPipeline
from toy_worker import ToyWorker, use_numpy_kernels
from vllm.v1.request import RequestStatus
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from ebbtide.engines.vllm.state_log.early_stage import EarlyStageModelState
from ebbtide.engines.vllm.state_log.model_state import DeferringModelState

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not ON_CPU, reason="with a GPU, integration/ runs the real worker itself"),
    pytest.mark.usefixtures("toy_cache"),
]
STATES = (EarlyStageModelState, DeferringModelState, MambaHybridModelState)
# The methods that a recurrent model's state overrides, including any that a new release adds.
METHODS = {
    name
    for owner in (MambaHybridModelState, DeferringModelState)
    for name, value in vars(owner).items()
    if inspect.isfunction(value) and not name.startswith("_")
}
# Only attention reads the first two, and a dummy batch has random names.
UNREAD = {"positions", "slot_mappings", "req_ids"}


def plain(value):
    """A copy that `==` compares, with the type and shape of each array."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def describe(name, value):
    """The arguments of a call as a flat dict, for a readable difference."""
    if name == "input_batch":
        is_real = dataclasses.is_dataclass(value)
        fields = [field.name for field in dataclasses.fields(value)] if is_real else vars(value)
        return {f"{name}.{x}": plain(getattr(value, x)) for x in fields if x not in UNREAD}
    if name == "attn_groups":
        groups = [group for own in value for group in own if group.layer_names != ["attention"]]
        return {name: [(g.layer_names, type(g.get_metadata_builder(0))) for g in groups]}
    if hasattr(value, "input_block_tables"):
        by_slot = [table.gpu for table in value.block_tables]
        return {name: plain([by_slot, value.input_block_tables])}
    return {} if name in UNREAD else {name: plain(value)}


@pytest.fixture
def trace(monkeypatch):
    """The calls that a worker makes on its model state, without those that the state makes."""
    calls, depth = [], []

    def record(method, signature):
        @functools.wraps(method)
        def recorded(*args, **kwargs):
            if not depth:
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                call = {"method": method.__name__}
                for name, value in list(bound.arguments.items())[1:]:
                    call |= describe(name, value)
                calls.append(call)
            depth.append(method)
            try:
                return method(*args, **kwargs)
            finally:
                depth.pop()

        return recorded

    for name in METHODS:
        owners = [x for x in STATES if hasattr(x, name)]
        signature = inspect.signature(getattr(owners[-1], name))
        for owner in owners:
            monkeypatch.setattr(owner, name, record(getattr(owner, name), signature))
    return calls


class Compared:
    """A toy worker, which has a real one follow each of its steps and compares the two."""

    def __init__(self, trace, real_config, config, *cache):
        self.trace, self.methods = trace, set()
        self.real = self.real_class(real_config, *cache)
        real_calls = self.take_calls()
        super().__init__(config, *cache)
        self.compare(self.take_calls(), real_calls)

    def take_calls(self):
        calls = self.trace.copy()
        self.trace.clear()
        return calls

    def compare(self, calls, real_calls):
        assert [call["method"] for call in calls] == [call["method"] for call in real_calls]
        for call, real_call in zip(calls, real_calls, strict=True):
            # The toy's batch has only the fields that the model state reads.
            assert call == {name: real_call[name] for name in call}
            self.methods.add(call["method"])
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(self.pages.flatten(1), self.real.pages, **exactly)
        torch.testing.assert_close(self.log, self.real.log, **exactly)

    def drafts_and_graph(self, work):
        """What the real worker needs to run the toy's last batch."""
        if not work.num_scheduled_tokens:
            return {}, None
        batch, drafts = self.batch, {}
        for name, end in zip(batch.req_ids, batch.query_start_loc_np[1:], strict=False):
            count = len(work.scheduled_spec_decode_tokens.get(name, ()))
            drafts[name] = batch.input_ids[end - count : end].tolist()
        is_padded = batch.num_reqs_after_padding > batch.num_reqs
        return drafts, batch.num_reqs_after_padding if is_padded else None


class EarlyTwins(Compared, EarlyStage):
    real_class = RealEarlyStage

    def follow(self, work, step, pad):
        self.trace.clear()  # of the last stage's calls
        real_work = copy.deepcopy(work)
        with pytest.MonkeyPatch.context() as patch:
            use_numpy_kernels(patch)
            super().follow(work, step, pad)
        calls, (drafts, graph_rows) = self.take_calls(), self.drafts_and_graph(work)
        self.real.follow(real_work, drafts, step.sampled if step else [], graph_rows)
        self.compare(calls, self.take_calls())


class Twins(Compared, ToyWorker):
    real_class = RealWorker

    def run(self, work, accepts, pad):
        real_work = copy.deepcopy(work)
        with pytest.MonkeyPatch.context() as patch:
            use_numpy_kernels(patch)
            output = super().run(work, accepts, pad)
        calls, (drafts, graph_rows) = self.take_calls(), self.drafts_and_graph(work)
        answers = dict(zip(output.req_ids, output.sampled_token_ids or (), strict=True))
        real_output = self.real.run(real_work, drafts, answers, graph_rows)
        assert real_output.req_ids == output.req_ids
        assert real_output.sampled_token_ids == output.sampled_token_ids
        self.compare(calls, self.take_calls())
        return output

    def run_dummy(self, rows, in_graph=False):
        super().run_dummy(rows, in_graph)
        calls = self.take_calls()
        self.real.run_dummy(rows, in_graph)
        self.compare(calls, self.take_calls())


@pytest.mark.parametrize(
    "setup", ["gdn-verify-async", "kda-decode-partial", "mamba-verify-uncached"]
)
def test_the_toy_worker_drives_the_model_state_as_vllms_does(setup, trace, monkeypatch):
    real_config, config = (small_config(setup) for _ in range(2))
    stub_the_gpu(monkeypatch)
    engine = Engine(config, worker=functools.partial(Twins, trace, real_config))
    worker, scheduler = engine.worker, engine.scheduler
    worker.run_dummy(2, in_graph=True)

    # A prompt that takes two steps runs beside a request that keeps some, all or no drafts.
    text = worker.random_text(3 * BLOCK + 4)
    engine.add(worker.random_text(5), 40 if "verify" in setup else 14), engine.add(text, 2)
    engine.step(), engine.step()
    engine.step(lambda drafts: min(drafts, 1), drafts=0, pad=True)
    engine.step(drafts=2), engine.step(lambda drafts: 0)
    assert engine.requests[1].is_finished()

    # Two prompts share its text, so they can start from the prefix cache.
    engine.add(text + worker.random_text(2), 2), engine.add(text[: 2 * BLOCK + 1], 2)
    engine.step(), engine.step(pad=True)
    assert bool(engine.seen["hits"]) == ("uncached" not in setup)
    assert bool(engine.seen["copies"]) == ("partial" in setup)
    worker.run_dummy(3)

    # The worker still has a streaming request when its next input arrives.
    for length in (2, 3):
        engine.add(worker.random_text(length), 1, "session", resumable=True)
        engine.step(pad=True), engine.step(pad=True)
    scheduler.finish_requests("session", RequestStatus.FINISHED_ABORTED)

    engine.settle()
    scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.finish()
    assert engine.seen["preemptions"]
    engine.step()  # which only removes the last request
    assert not worker.requests
    assert worker.methods == METHODS


@pytest.mark.parametrize("setup", ["gdn-verify-async-pipeline2", "mamba-decode-async-pipeline3"])
def test_the_toy_early_stage_drives_the_model_state_as_vllms_does(setup, trace, monkeypatch):
    config = small_config(setup)
    stub_the_gpu(monkeypatch)
    first = functools.partial(EarlyTwins, trace, another(config))
    engine = Engine(
        config, worker=functools.partial(ToyPipeline, another(config), early_stage=first)
    )
    text = engine.worker.random_text

    # A prompt that takes two steps runs beside verifies, one of which is aborted in flight.
    decoding, aborted = engine.add(text(5), 14), engine.add(text(3), 20)
    engine.step()
    engine.add(text(3 * BLOCK + 4), 2)
    while aborted.num_output_tokens < 3:
        engine.step(lambda drafts: drafts // 2, pad=True)
    engine.scheduler.finish_requests(aborted.request_id, RequestStatus.FINISHED_ABORTED)
    engine.finish()
    engine.extend(decoding, 2)
    engine.finish()
    assert engine.seen["hits"] == 1
