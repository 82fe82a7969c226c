"""`ebbtide doctor --model`: the start-up table of a model and its options, with nothing started."""

from collections.abc import Iterator

from ebbtide.doctor import cards, driver, in_sglang, in_vllm
from ebbtide.doctor.records import Job, Outcome, StageTable
from ebbtide.engines.common import table
from ebbtide.engines.common.settings import environment_switch
from ebbtide.engines.common.unselected import REMEDY
from ebbtide.engines.sglang.versions import SGLANG
from ebbtide.engines.vllm.versions import VLLM
from ebbtide.harness import child
from ebbtide.harness.reports import CommandError, Report, installed_version
from ebbtide.ops.library import ARCHITECTURES
from ebbtide.parity.models import refuse_a_wrong_path

LABELS = {engine.package: engine.label for engine in (VLLM, SGLANG)}
STAGES = 3  # importing the engine, reading the config and building the model
LOG_NOTE = (
    "The log's size is an upper limit. At start-up it shrinks to fit the free memory, and if too "
    "little is left, state writes aren't deferred."
)
SELF_CHECK_NOTE = (
    "On this GPU, start-up first checks the recurrent kernels against float64, and leaves them to "
    "the engine if that fails. This table assumes that they pass."
)
SGLANG_NOTE = (
    "SGLang's own kernels, and any draft model or LoRA adapter, are first loaded at start-up, "
    "which may still refuse them."
)
MEMORY_NOTE = "Whether the weights load, and fit in memory, is known only at start-up."


def preview(
    model: str, options: list[str], gpu: str | None, engine: str, announce: child.Announce
) -> Report:
    """Passes unless a required part isn't ours. `announce` is called at most `STAGES` times."""
    if not installed_version(engine):
        raise CommandError(_missing(engine))
    if "://" not in model:  # vLLM also reads object stores
        refuse_a_wrong_path(model)
    card = cards.installed() if gpu is None else cards.named(gpu)
    try:
        is_switched_on = bool(environment_switch())
    except ValueError as error:
        raise CommandError(str(error).removeprefix("ebbtide: ")) from None

    job = Job(model, options, card, cards.code_for(card, ARCHITECTURES), engine)
    run = in_vllm.run if engine == VLLM.package else in_sglang.run
    try:
        with driver.hidden():
            outcome = child.run(run, job, announce)
    except child.Failure as failure:
        raise CommandError(f"the preview failed: {failure.cause}\n{failure.log}".strip()) from None
    return report_of(job, outcome, is_switched_on)


def _missing(engine: str) -> str:
    problem = f"--model needs {LABELS[engine]}, which the `{engine}` extra brings"
    others = (f"; for {LABELS[x]}, add --engine {x}" for x in LABELS if installed_version(x))
    return problem + "".join(others)


def report_of(job: Job, outcome: Outcome, is_switched_on: bool) -> Report:
    parts = [part for stage in outcome.tables for part in stage.layers]
    unmet = None
    try:
        table.require(outcome.required, parts)
    except RuntimeError as refusal:
        unmet = str(refusal).removeprefix("ebbtide: ")
    return {
        "passed": unmet is None,
        "model": job.model,
        "engine": f"{LABELS[job.engine]} {outcome.version}",
        "gpu": {"name": job.card.name, "capability": job.card.version},
        "stages": list(map(_stage, outcome.tables)),
        "required": list(outcome.required),
        "unmet": unmet,
        "notes": list(_notes(job, outcome, parts, is_switched_on)),
    }


def _stage(stage: StageTable) -> Report:
    parts = [part._asdict() | {"layers": count} for part, count in stage.layers.items()]
    return {"parts": parts, "table": stage.text}


def _notes(
    job: Job, outcome: Outcome, parts: list[table.Part], is_switched_on: bool
) -> Iterator[str]:
    if not (is_switched_on or outcome.options_select_us):
        yield f"These options don't select ebbtide yet; {REMEDY}."
    if job.engine == SGLANG.package:  # whose log always fits, since it replaces larger snapshots
        yield SGLANG_NOTE
    elif any(part.name == table.DEFERRAL_PART and not part.fallback_reason for part in parts):
        yield LOG_NOTE
    if outcome.needs_self_check:
        yield SELF_CHECK_NOTE
    yield MEMORY_NOTE
