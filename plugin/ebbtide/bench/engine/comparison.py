"""Runs every contender in every scenario, each in a process of its own, and makes the report."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path

from ebbtide.bench import gpu as gpus
from ebbtide.bench.engine import in_vllm, model_shapes, records, tuning, verdict
from ebbtide.bench.engine.records import Contender, Figure, Job, Scenario, Workload
from ebbtide.harness import child, vllm_engine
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
        jobs = [
            Job(model, text, plan.workload, plan.repeats, plan.engine_options, scenario, contender)
            for scenario in scenarios
            for contender in records.contenders(scenario, model_type)
        ]
        runs = _run_all(jobs, on_stage)
    is_standard = plan.workload == Workload.standard(scenarios[0]) and not plan.engine_options
    targets = verdict.TARGETS.get(plan.shape or "", {}) if gpu.has_targets and is_standard else {}
    return verdict.judge(runs, targets) | {
        "gpu": gpu.name,
        "versions": gpus.versions(),
        **asdict(plan),
        "synthetic_acceptance": records.SYNTHETIC_ACCEPTANCE if plan.shape else None,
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
    vllm_engine.refuse_reserved(options, "bench engine")
    gpus.require_engine("vLLM")


def _text(model: str, workload: Workload) -> list[int]:
    """Python's help topics, repeated if a prompt could take more than half of them."""
    text = models.tokenise(model, read_text(None))
    return text * (1 + 2 * workload.input_tokens // len(text))


def _run_all(jobs: list[Job], on_stage: OnStage) -> dict[Scenario, dict[Contender, Report]]:
    stages = records.UNTIMED_STAGES + jobs[0].repeats
    runs: dict[Scenario, dict[Contender, Report]] = {}
    for index, job in enumerate(jobs):
        name, done = f"{job.scenario}, {job.contender}", count(stages * index)

        def announce(stage: str, name: str = name, done: Iterator[int] = done) -> None:
            on_stage(f"{name}: {stage}", next(done) / (stages * len(jobs)))

        try:
            run = verdict.figures(job, child.run(in_vllm.run, tuning.tuned(job), announce))
        except child.Failure as failure:
            run = {"problem": failure.cause, "log": failure.log}
            print(failure.log, end="", file=sys.stderr)
        runs.setdefault(job.scenario, {})[job.contender] = run
        outcome = run["problem"] or f"{run[Figure.SPEED]:,.0f} tokens/s"
        print(f"{name}: {outcome}", file=sys.stderr)
    return runs
