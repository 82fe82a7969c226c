"""`ebbtide doctor --model`: the start-up table of a model and its options, with nothing started."""

from collections.abc import Iterator

from ebbtide.doctor import cards, driver, in_vllm
from ebbtide.doctor.records import Job, Outcome, StageTable
from ebbtide.engines.common import table
from ebbtide.engines.common.settings import environment_switch
from ebbtide.engines.common.unselected import REMEDY
from ebbtide.harness import child
from ebbtide.harness.reports import CommandError, Report, installed_version
from ebbtide.ops.library import ARCHITECTURES
from ebbtide.parity.models import _refuse_a_wrong_path

STAGES = 3  # importing the engine, reading the config and building the model
LOG_NOTE = (
    "The log's size is an upper limit. At start-up it shrinks to fit the free memory, and if too "
    "little is left, state writes aren't deferred."
)
SELF_CHECK_NOTE = (
    "On this GPU, start-up first checks the recurrent kernels against float64, and leaves them to "
    "the engine if that fails. This table assumes that they pass."
)
MEMORY_NOTE = "Whether the weights load, and fit in memory, is known only at start-up."


def preview(
    model: str, options: list[str], gpu: str | None, engine: str, announce: child.Announce
) -> Report:
    """Passes unless a required part isn't ours. `announce` is called at most `STAGES` times."""
    if engine != "vllm":
        raise CommandError(
            "only vLLM's table can be previewed, since SGLang's depends on pools and backends "
            "that need the GPU. Start the server with `require` in EBBTIDE_SETTINGS instead"
        )
    if not installed_version("vllm"):
        raise CommandError("--model needs vLLM, which the `vllm` extra brings")
    if "://" not in model:  # vLLM also reads object stores
        _refuse_a_wrong_path(model)
    card = cards.installed() if gpu is None else cards.named(gpu)
    try:
        is_switched_on = bool(environment_switch())
    except ValueError as error:
        raise CommandError(str(error).removeprefix("ebbtide: ")) from None

    job = Job(model, options, card, cards.code_for(card, ARCHITECTURES))
    try:
        with driver.hidden():
            outcome = child.run(in_vllm.run, job, announce)
    except child.Failure as failure:
        raise CommandError(f"the preview failed: {failure.cause}\n{failure.log}".strip()) from None
    return report_of(job, outcome, is_switched_on)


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
        "engine": f"vLLM {outcome.version}",
        "gpu": {"name": job.card.name, "capability": job.card.version},
        "stages": list(map(_stage, outcome.tables)),
        "required": list(outcome.required),
        "unmet": unmet,
        "notes": list(_notes(outcome, parts, is_switched_on)),
    }


def _stage(stage: StageTable) -> Report:
    parts = [part._asdict() | {"layers": count} for part, count in stage.layers.items()]
    return {"parts": parts, "table": stage.text}


def _notes(outcome: Outcome, parts: list[table.Part], is_switched_on: bool) -> Iterator[str]:
    if not (is_switched_on or outcome.options_select_us):
        yield f"These options don't select ebbtide yet; {REMEDY}."
    if any(part.name == table.DEFERRAL_PART and not part.fallback_reason for part in parts):
        yield LOG_NOTE
    if outcome.needs_self_check:
        yield SELF_CHECK_NOTE
    yield MEMORY_NOTE
