"""Random arrivals, aborts, shared prefixes and preemption, for as long as asked."""

import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import psutil
import torch

import workloads

ROUNDS = 15  # each ends with an idle engine, whose memory is measured
SAMPLED_REQUESTS = 360
MOST_WAITING, LONGEST_ANSWER, LONGEST_PROMPT = 8, 220, 1400
MOST_IDLE_STEPS = 200


@dataclass
class Job(workloads.Job):
    seconds: int = 0


@dataclass
class Result:
    samples: list = field(default_factory=list)
    seen: Counter = field(default_factory=Counter)
    memory: list = field(default_factory=list)


def run(job, announce):
    driver, result = workloads.Driver(workloads.start(job), job.text), Result()
    for number in range(ROUNDS):
        announce(f"round {number + 1} of {ROUNDS}")
        driver.record = workloads.Record(seen=result.seen)
        _round(driver, time.monotonic() + job.seconds / ROUNDS)
        result.seen["rounds with split states"] += any(
            driver.in_workers(workloads.has_split_states)
        )
        answered = [sample for sample in driver.record.samples if sample.tokens]
        assert all(math.isfinite(x) for sample in answered for x in sample.logprobs)
        result.seen.update(requests=len(answered), tokens=sum(len(x.tokens) for x in answered))
        # Stock gives a prompt of one token a wrong state, which is no baseline.
        if not job.selected:
            answered = [sample for sample in answered if len(sample.prompt) > 1]
        result.samples += driver.rng.sample(
            answered, min(len(answered), SAMPLED_REQUESTS // ROUNDS)
        )
        driver.samples.clear(), driver.record.samples.clear(), answered.clear()
        result.memory.append(
            {
                "allocated": torch.cuda.memory_allocated(),
                "reserved": torch.cuda.memory_reserved(),
                "host": psutil.Process().memory_info().rss,
            }
        )
    return result


def _round(driver, end):
    rng, seen, recent = driver.rng, driver.record.seen, deque(maxlen=40)
    idle_steps = 0
    while (is_open := time.monotonic() < end) or driver.scheduler.has_unfinished_requests():
        if is_open and len(driver.scheduler.waiting) < MOST_WAITING and rng.random() < 0.3:
            for _ in range(rng.choice([1, 1, 1, 6])):
                recent.append(driver.add(_prompt(driver, recent), rng.randint(1, LONGEST_ANSWER)))
        if is_open and recent and rng.random() < 0.03:
            name = rng.choice(recent)
            seen["aborts"] += not driver.requests[name].is_finished()
            driver.core.abort_requests([name])
        if is_open and rng.random() < 0.003:
            _preempt_all(driver)
        before = _answers(seen)
        driver.step()
        is_stuck = _answers(seen) == before and driver.scheduler.has_unfinished_requests()
        idle_steps = idle_steps + 1 if is_stuck else 0
        assert idle_steps < MOST_IDLE_STEPS, "requests wait, and none gets a token"
    driver.finish()


def _preempt_all(driver):
    """During a connector's transfer, vLLM preempts every request but refuses to clear its cache."""
    try:
        driver.core.reset_prefix_cache(reset_running_requests=True)
    except RuntimeError as error:
        if "remote KV transfer" not in str(error):
            raise


def _answers(seen):
    return sum(count for event, count in seen.items() if event.startswith("steps of"))


def _prompt(driver, recent):
    """New text, or a next turn or sibling of a recent request."""
    rng = driver.rng
    if not recent or rng.random() < 0.6:
        return driver.stretch(rng.choice([rng.randint(1, 60), rng.randint(1, driver.block + 100)]))
    earlier = driver.text_of(rng.choice(recent))[: LONGEST_PROMPT - 20]
    prompt = earlier[: rng.choice([len(earlier), rng.randint(1, len(earlier))])]
    prompt += driver.stretch(rng.randint(1, 20))
    driver.record.seen["hits"] += driver.cached_length(prompt) > 0
    return prompt
