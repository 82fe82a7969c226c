"""Runs every contender in every scenario, each in a process of its own, and makes the report."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count, groupby
from pathlib import Path

from ebbtide.bench import gpu as gpus
from ebbtide.bench.engine import in_sglang, in_vllm, model_shapes, records, tuning, verdict
from ebbtide.bench.engine.records import Contender, Figure, Job, Run, Scenario, Workload
from ebbtide.harness import child, sglang_engine, vllm_engine
from ebbtide.harness.reports import CommandError, Report
from ebbtide.parity import models
from ebbtide.parity.text import read_text

OnStage = Callable[[str, float], object]  # It takes a description, and the share that is done.


@dataclass(frozen=True)
class Plan:
    model: str | None
    shape: str | None
    workload: Workload
    repeats: int
    engine_options: list[str]
    engine: str  # its package
    turns: int  # the times that each contender is started

    @property
    def stock(self) -> Contender:
        return records.STOCK[self.engine]


def compare(plan: Plan, scenarios: list[Scenario], on_stage: OnStage) -> Report:
    _require_usable(plan, scenarios)
    gpu = gpus.find_gpu()
    with tempfile.TemporaryDirectory() as folder:
        if plan.shape:
            model, text = str(model_shapes.write_config(plan.shape, Path(folder))), None
            model_type = model_shapes.SHAPES[plan.shape]["model_type"]
        else:
            model = str(plan.model)
            text = _text(model, plan.workload)
            model_type = models.read_config(model).get_text_config().model_type
        job = partial(Job, model, text, plan.workload, plan.repeats, plan.engine_options)
        jobs = [
            job(scenario, contender, stock=plan.stock, is_mamba=records.is_mamba(model_type))
            for scenario in scenarios
            for contender in records.contenders(scenario, model_type, plan.stock)
        ]
        runs = _run_all(jobs, plan.turns, on_stage)
    is_standard = plan.workload == Workload.standard(scenarios[0]) and not plan.engine_options
    targets = verdict.TARGETS[plan.stock].get(plan.shape or "", {})
    return verdict.judge(runs, targets if gpu.has_targets and is_standard else {}) | {
        "gpu": gpu.name,
        "versions": gpus.versions(plan.engine),
        **asdict(plan),
        "synthetic_acceptance": records.SYNTHETIC_ACCEPTANCE[plan.stock] if plan.shape else None,
        "runs": runs,
    }


def _require_usable(plan: Plan, scenarios: list[Scenario]) -> None:
    if Scenario.PROMPT in scenarios and len(scenarios) > 1:
        raise CommandError("the prompt scenario has a workload of its own, so run it alone")
    options = plan.engine_options
    if options and not options[0].startswith("-"):
        option = "--shape" if options[0].lower() in model_shapes.SHAPES else "--model"
        raise CommandError(f"to name a model, write {option} {options[0]}")
    if plan.model is not None and plan.shape is not None:
        raise CommandError("give --model or --shape, not both")
    if plan.model is None and plan.shape not in model_shapes.SHAPES:
        raise CommandError(f"there is no shape {plan.shape!r}; choose from {model_shapes.NAMES}")
    if plan.stock is Contender.SGLANG:
        if connectors := [x for x in scenarios if x in records.CONNECTORS]:
            raise CommandError(f"the {connectors[0]} scenario is for vLLM alone")
        sglang_engine.refuse_reserved(options, "bench engine")
    else:
        vllm_engine.refuse_reserved(options, "bench engine")
    gpus.require_engine(plan.stock)


def _text(model: str, workload: Workload) -> list[int]:
    """Python's help topics, repeated if a prompt could take more than half of them."""
    text = models.tokenise(model, read_text(None))
    return text * (1 + 2 * workload.input_tokens // len(text))


def _in_turns(jobs: list[Job], turns: int) -> Iterator[Job]:
    """Every other turn of a scenario goes backwards, so that a machine's drift favours no side."""
    for _, group in groupby(jobs, lambda job: job.scenario):
        sides = list(group)
        for turn in range(turns):
            yield from reversed(sides) if turn % 2 else sides


def _run_all(
    jobs: list[Job], turns: int, on_stage: OnStage
) -> dict[Scenario, dict[Contender, Report]]:
    stages = records.UNTIMED_STAGES + jobs[0].repeats
    reports: dict[Scenario, dict[Contender, Report]] = {job.scenario: {} for job in jobs}
    finished: dict[str, list[Run]] = {}
    for index, job in enumerate(_in_turns(jobs, turns)):
        name, done = f"{job.scenario}, {job.contender}", count(stages * index)
        if reports[job.scenario].get(job.contender, {}).get("problem"):
            continue

        def announce(stage: str, name: str = name, done: Iterator[int] = done) -> None:
            on_stage(f"{name}: {stage}", next(done) / (stages * len(jobs) * turns))

        run = in_sglang.run if job.stock is Contender.SGLANG else in_vllm.run
        try:
            finished.setdefault(name, []).append(child.run(run, tuning.tuned(job), announce))
            report = verdict.figures(job, Run.pooled(finished[name]))
        except child.Failure as failure:
            report = {"problem": failure.cause, "log": failure.log}
            print(failure.log, end="", file=sys.stderr)
        reports[job.scenario][job.contender] = report
        outcome = report["problem"] or f"{report[Figure.SPEED]:,.0f} tokens/s"
        print(f"{name}: {outcome}", file=sys.stderr)
    return reports
