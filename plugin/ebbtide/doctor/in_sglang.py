"""In a child process: the tables that SGLang's schedulers would log, from the model's config."""

import argparse
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NoReturn
from unittest import mock

from ebbtide.doctor import sglang_platform, stand_in_gpu
from ebbtide.doctor.cards import Card, Code
from ebbtide.doctor.records import Job, Outcome
from ebbtide.doctor.refusals import explained
from ebbtide.engines.common.settings import SWITCH_VARIABLE
from ebbtide.engines.sglang import api, selection
from ebbtide.engines.sglang.versions import SGLANG
from ebbtide.harness.child import Announce
from ebbtide.harness.reports import CommandError

# A stage without attention has no limit of its own, and here no other stage can give it one.
DEFAULT_TOKENS = f"--max-total-tokens={1 << 24}"
# These follow the user's options, which could have SGLang ask another server for the weights.
NO_WEIGHTS = ("--load-format=dummy", "--startup-weight-load-mode=serial")


def run(job: Job, announce: Announce) -> Outcome:
    announce("importing SGLang")
    gc.disable()  # The process is short-lived, and collecting slows SGLang's imports.
    prepare(job.card, job.code)
    return outcome_of(job.model, job.options, announce)


def prepare(card: Card, code: Code) -> None:
    stand_in_gpu.present(card, code)
    with explained("SGLang can't be imported"):
        if problem := SGLANG.refusal_reason(allow_untested=True):
            raise CommandError(problem)
        sglang_platform.install(card)
        from sglang.srt.plugins import load_plugins

        load_plugins()


def outcome_of(model: str, options: list[str], announce: Announce) -> Outcome:
    with explained("SGLang refuses the options"):
        arguments = _arguments(model, options)
        is_selected = selection.is_asked_for(arguments)
    _refuse_downloads(arguments)

    announce("reading the config")
    os.environ[SWITCH_VARIABLE] = "1"  # whichever attention backend the options name
    with explained(f"SGLang refuses {model} with these options"):
        arguments.resolve_once()
        arguments.check_server_args()
    if selection.settings_of(arguments) is None:
        raise CommandError("SGLang didn't load the plugin; run `ebbtide doctor` to see why")
    resolved: Any = api.resolved_view(arguments)
    if resolved.device != "cuda":
        raise CommandError(f"the preview is for a GPU, but SGLang's device is {resolved.device}")

    announce("building the model")
    stages = []
    with explained(f"SGLang can't build {model} with these options, without weights or a GPU"):
        from ebbtide.doctor import sglang_stage

        for index in range(resolved.pp_size):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as scheduler:
                stages.append(scheduler.submit(sglang_stage.start, arguments, index).result())
    tables = [stage.table for stage in stages]
    required = tuple(dict.fromkeys(part for stage in stages for part in stage.required))
    is_checked = any(stage.needs_self_check for stage in stages)
    return Outcome(SGLANG.version(), tables, required, is_selected, is_checked)


def _arguments(model: str, options: list[str]) -> Any:
    """Takes every option of `sglang serve`, so that a server's line can be pasted."""
    from sglang.srt.server_args import prepare_server_args

    with mock.patch.object(argparse.ArgumentParser, "error", _refuse):
        return prepare_server_args([DEFAULT_TOKENS, *options, "--model-path", model, *NO_WEIGHTS])


def _refuse_downloads(arguments: Any) -> None:
    """SGLang fetches more than a config from these sources, as it resolves its arguments."""
    from sglang.srt.environ import envs

    paths = arguments.model_path, arguments.tokenizer_path, arguments.speculative_draft_model_path
    for path in (x for x in paths if x and not os.path.exists(x)):
        if ":" in path or path.endswith(".gguf") or envs.SGLANG_USE_MODELSCOPE.get():
            raise CommandError(f"SGLang would download {path}; give a folder with its config.json")


def _refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
    raise CommandError(f"SGLang refuses the options: {message}")
