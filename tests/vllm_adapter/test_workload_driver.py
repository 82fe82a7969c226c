"""The driver of the whole-engine tests, which need a GPU, against this release's scheduler."""

from types import SimpleNamespace

import numpy as np
import pytest
from toy_core import Engine, small_config
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

from workloads import Driver, Record

pytestmark = pytest.mark.usefixtures("single_rank", "any_prefill")


def answer(scheduler):
    """Each request's next token is its length, and that token's log-probability the negative."""
    work = scheduler.schedule()
    names = list(work.num_scheduled_tokens)
    tokens = np.array([scheduler.requests[name].num_tokens for name in names])[:, None]
    logprobs = LogprobsLists(tokens, -tokens.astype(np.float32), np.ones(len(names), np.int64))
    output = ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens.tolist(), logprobs=logprobs)
    return scheduler.update_from_output(work, output)[0]


def test_each_token_is_recorded_with_its_log_probability():
    engine = Engine(small_config("gdn"))
    core = SimpleNamespace(
        scheduler=engine.scheduler,
        vllm_config=engine.config,
        request_block_hasher=engine.hasher,
        add_request=engine.scheduler.add_request,
    )
    client = SimpleNamespace(engine_core=core, get_output=lambda: answer(engine.scheduler))
    driver = Driver(SimpleNamespace(llm_engine=SimpleNamespace(engine_core=client)), [1] * 50)
    driver.record = Record()
    for length, tokens in ((2, 3), (5, 1), (4, 2)):
        driver.add(driver.stretch(length), tokens)
    driver.step(3)
    assert [sample.tokens for sample in driver.record.samples] == [[2, 3, 4], [5], [4, 5]]
    assert [sample.logprobs for sample in driver.record.samples] == [[-2, -3, -4], [-5], [-4, -5]]
