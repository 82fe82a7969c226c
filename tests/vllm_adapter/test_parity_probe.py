"""What parity expects of vLLM's workers, from their start-up tables."""

from types import SimpleNamespace

import pytest
import test_attention_layer
from vllm.v1.core.sched.output import SchedulerOutput

from ebbtide.harness import expectations, probe

build = test_attention_layer.build


def observe(workers, batches):
    """Each batch is its requests' numbers of tokens."""

    def work():
        for counts in batches:
            scheduled = SchedulerOutput.make_empty()
            scheduled.num_scheduled_tokens = dict(enumerate(counts))
            assert all(x.model_runner.execute_model(scheduled, None) == "ran" for x in workers)

    llm = SimpleNamespace(collective_rpc=lambda name: [getattr(x, name)() for x in workers])
    return probe.observe(llm, work)


def worker(layer, **launches):
    own = probe.Probe()
    own.vllm_config = layer.config
    own.model_runner = SimpleNamespace(execute_model=lambda scheduled, tensors: "ran")
    own.ebbtide_start_profile, own.ebbtide_stop_profile = list, lambda: (launches, {})
    return own


@pytest.mark.parametrize(
    ("options", "drafts", "batches", "reason"),
    [
        ({}, 0, [], ""),
        ({}, 3, [], ""),
        ({}, 40, [], "a step of 41 tokens counts as a short prefill"),
        ({"graphs": "FULL"}, 40, [], ""),
        ({"beside": 4}, 0, [[1200], [1]], "from about 8,192 tokens a step, and the longest had 1,"),
        ({"beside": 4}, 0, [[8192], [1]], ""),
        ({"beside": 4}, 0, [[8191], [8192, 1]], "raise --longest-prompt"),
    ],
)
def test_attention_is_due_in_the_batches_that_it_serves(
    options, drafts, batches, reason, build, as_on_a_gpu, monkeypatch
):
    monkeypatch.setattr(probe.versions, "verified_drafts", lambda config: drafts)
    seen = as_on_a_gpu(observe, [worker(build(**options)[0])], batches)
    check = expectations.check(seen.expectations, seen.launches)["attention"]
    assert check["status"] == ("unmeasured" if reason else "failed")
    assert reason in check["detail"]


def test_every_stage_of_a_pipeline_counts(build, as_on_a_gpu):
    stages = [worker(build(cache="auto")[0], gemm=1), worker(build()[0], gemm=2, ours=1)]
    seen = as_on_a_gpu(observe, stages, [])
    assert seen.launches == {"gemm": 3, "ours": 1}
    assert [expectation.part for expectation in seen.expectations] == ["attention"]
    assert seen.notes == ["attention: needs --kv-cache-dtype fp8"]
