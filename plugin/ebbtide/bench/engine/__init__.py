"""`ebbtide bench engine`: a whole model's speed and cache capacity, with and without ebbtide."""

import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import typer
from rich.progress import Progress

from ebbtide.bench import PACKAGES, require_gpu
from ebbtide.bench.engine import in_vllm, model_shapes, tables, tuning, verdict
from ebbtide.bench.engine.records import (
    SYNTHETIC_ACCEPTANCE,
    UNTIMED_STAGES,
    Contender,
    Figure,
    Job,
    Scenario,
    Workload,
    contenders,
)
from ebbtide.cli import inputs, output
from ebbtide.harness import child, vllm_engine
from ebbtide.harness.reports import CommandError, Report, installed_version
from ebbtide.parity import models

SHAPE_NAMES = ", ".join(model_shapes.SHAPES)


@dataclass(frozen=True)
class _Plan:
    model: str | None
    shape: str | None
    workload: Workload
    repeats: int
    engine_options: list[str]


def engine(
    context: typer.Context,
    model: str | None,
    shape: str | None,
    scenario_name: str | None,
    requests: int | None,
    input_tokens: int | None,
    output_tokens: int | None,
    repeats: int,
    as_json: bool,
) -> None:
    scenario = Scenario(scenario_name) if scenario_name else None
    if model is None and shape is None:
        shape = model_shapes.DEFAULT
    standard = Workload.standard(scenario)
    workload = Workload(
        requests or standard.requests,
        input_tokens or standard.input_tokens,
        output_tokens or standard.output_tokens,
    )
    plan = _Plan(model, shape and shape.lower(), workload, repeats, context.args)
    scenarios = [scenario] if scenario else [Scenario.PLAIN, Scenario.MTP]

    def compare(progress: Progress) -> Report:
        inputs.refuse_misspelt_options(context)
        return _compare(plan, scenarios, progress)

    output.run(compare, tables.render, as_json)


def _compare(plan: _Plan, scenarios: list[Scenario], progress: Progress) -> Report:
    _require_usable(plan)
    gpu = require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        if plan.shape:
            model, text = str(model_shapes.write_config(plan.shape, Path(folder))), None
            model_type = model_shapes.SHAPES[plan.shape]["model_type"]
        else:
            model = str(plan.model)
            text, model_type = _text(model, plan.workload), _model_type(model)
        jobs = [
            Job(model, text, plan.workload, plan.repeats, plan.engine_options, scenario, contender)
            for scenario in scenarios
            for contender in contenders(scenario, model_type)
        ]
        runs = _run_all(jobs, progress)
    usual = plan.workload == Workload.standard(scenarios[0])
    standard = (
        any(name in gpu for name in verdict.TARGET_GPUS) and usual and not plan.engine_options
    )
    targets = verdict.TARGETS.get(plan.shape, {}) if plan.shape and standard else {}
    return verdict.judge(runs, targets) | {
        "gpu": gpu,
        "versions": {name: installed_version(name) for name in PACKAGES},
        **asdict(plan),
        "synthetic_acceptance": SYNTHETIC_ACCEPTANCE if plan.shape else None,
        "runs": runs,
    }


def _require_usable(plan: _Plan) -> None:
    options = plan.engine_options
    if options and not options[0].startswith("-"):
        option = "--shape" if options[0].lower() in model_shapes.SHAPES else "--model"
        raise CommandError(f"to name a model, write {option} {options[0]}")
    if plan.model is not None and plan.shape is not None:
        raise CommandError("give --model or --shape, not both")
    if plan.model is None and plan.shape not in model_shapes.SHAPES:
        raise CommandError(f"there is no shape {plan.shape!r}; choose from {SHAPE_NAMES}")
    vllm_engine.refuse_reserved(options, "bench engine")
    if not installed_version("vllm"):
        raise CommandError("vLLM isn't installed; the `vllm` extra brings it")


def _text(model: str, workload: Workload) -> list[int]:
    """Python's help topics, repeated if a prompt could take more than half of them."""
    text = models.tokenise(model, inputs.read_text(None))
    return text * (1 + 2 * workload.input_tokens // len(text))


def _model_type(model: str) -> str:
    return models.read_config(model).get_text_config().model_type


def _run_all(jobs: list[Job], progress: Progress) -> dict[Scenario, dict[Contender, Report]]:
    stages = UNTIMED_STAGES + jobs[0].repeats
    task = progress.add_task("", total=stages * len(jobs))
    runs: dict[Scenario, dict[Contender, Report]] = {}
    for done, job in enumerate(jobs, 1):
        name = f"{job.scenario}, {job.contender}"

        def announce(stage: str, name: str = name) -> None:
            progress.update(task, description=f"{name}: {stage}", advance=1)

        try:
            run = verdict.figures(job, child.run(in_vllm.run, tuning.tuned(job), announce))
        except child.Failure as failure:
            run = {"problem": failure.cause, "log": failure.log}
            print(failure.log, end="", file=sys.stderr)
        runs.setdefault(job.scenario, {})[job.contender] = run
        progress.update(task, completed=stages * done)
        outcome = run["problem"] or f"{run[Figure.SPEED]:,.0f} tokens/s"
        print(f"{name}: {outcome}", file=sys.stderr)
    return runs
