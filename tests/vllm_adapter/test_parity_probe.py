"""What parity expects of vLLM's workers, from their start-up tables."""

from types import SimpleNamespace

import pytest
import test_attention_layer

from ebbtide.harness import expectations, probe

build = test_attention_layer.build


def observe(workers):
    llm = SimpleNamespace(collective_rpc=lambda name: [getattr(x, name)() for x in workers])
    return probe.observe(llm, list)


def worker(layer, **launches):
    own = probe.Probe()
    own.vllm_config = layer.config
    own.ebbtide_start_profile, own.ebbtide_stop_profile = list, lambda: (launches, {})
    return own


@pytest.mark.parametrize("options", [{}, {"beside": 4}], ids=str)
@pytest.mark.parametrize("ran", [True, False])
def test_attention_is_due_in_a_layer_that_it_serves(options, ran, build, as_on_a_gpu):
    launches = {"ebbtide::attention::prefill_kernel": 1} if ran else {}
    seen = as_on_a_gpu(observe, [worker(build(**options)[0], **launches)])
    check = expectations.check(seen.expectations, seen.launches)["attention"]
    assert check["status"] == ("ok" if ran else "failed")


def test_every_stage_of_a_pipeline_counts(build, as_on_a_gpu):
    stages = [worker(build(cache="auto")[0], gemm=1), worker(build()[0], gemm=2, ours=1)]
    seen = as_on_a_gpu(observe, stages)
    assert seen.launches == {"gemm": 3, "ours": 1}
    assert [expectation.part for expectation in seen.expectations] == ["attention"]
    assert seen.notes == ["attention: needs --kv-cache-dtype fp8"]
