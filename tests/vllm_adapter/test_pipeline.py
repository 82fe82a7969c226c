"""Deferred writes in a pipeline, whose first stage learns late what was accepted."""

import itertools

import pytest
from test_bookkeeping import CACHES, STEPS, check_random_histories, pairwise
from toy_core import BLOCK, MODELS, Engine, small_config
from toy_worker import use_numpy_kernels
from vllm.v1.core.sched.interface import PauseState

from ebbtide.engines.vllm.state_log import early_stage, steps

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("toy_cache")]
PIPELINES = ["async-pipeline2", "async-pipeline3"]


@pytest.fixture(autouse=True)
def _numpy_kernels(monkeypatch):
    use_numpy_kernels(monkeypatch)


@pairwise(MODELS, STEPS, PIPELINES, [*CACHES, "partial"], also=["gdn-decode-pipeline2"])
def test_random_histories(setup):
    check_random_histories(setup, examples=4)


def finish_just_past_a_boundary(setup):
    """A lone request's last step ends a block, which its next turn then starts from."""
    engine = Engine(small_config(setup))
    for prompt, past in itertools.product(range(2 * BLOCK - 5, 2 * BLOCK), (1, 2)):
        request = engine.add(engine.worker.random_text(prompt), 2 * BLOCK + past - prompt)
        engine.finish()
        engine.extend(request, 2)
        engine.finish()
    assert engine.seen["hits"] >= 5


@pairwise(MODELS, STEPS, PIPELINES)
def test_a_block_that_a_last_step_ends_is_exact_in_every_stage(setup):
    finish_just_past_a_boundary(setup)


def test_a_pipeline_that_may_run_dry_loses_that_block(monkeypatch):
    """This is how vLLM's own scheduler runs."""
    monkeypatch.setattr(steps, "is_selected", lambda config: False)
    with pytest.raises(AssertionError, match="a wrong state"):
        finish_just_past_a_boundary("gdn-verify-async-pipeline3")


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_request_that_finishes_during_a_pause_leaves_an_exact_block(pipeline):
    engine = Engine(small_config(f"gdn-verify-{pipeline}"))
    request = engine.add(engine.worker.random_text(2 * BLOCK - 2), 4)
    while request.num_computed_tokens <= 2 * BLOCK:
        engine.step()
    engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    while not request.is_finished():
        engine.step()
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.extend(request, 2)
    engine.finish()
    assert engine.seen["hits"] == 1


def test_a_stage_that_ignores_late_results_is_caught(monkeypatch):
    monkeypatch.setattr(early_stage, "commit_log", lambda *a, **k: None)
    with pytest.raises(AssertionError, match="a wrong state"):
        finish_just_past_a_boundary("gdn-verify-async-pipeline2")


@pairwise(MODELS, STEPS, ["async-pipeline2-partial"])
def test_prompts_in_chunks_of_one_token(setup):
    """Such chunks follow each other through the pipeline, with no result in between."""
    engine = Engine(small_config(setup, long_prefill_token_threshold=1))
    text = engine.worker.random_text(12)
    engine.add(engine.worker.random_text(1), 16), engine.add(text, 3)
    engine.finish()
    engine.add(text + engine.worker.random_text(2), 2)
    engine.finish()
    assert engine.seen["hits"] == 1
