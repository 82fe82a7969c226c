"""In a child process: the tables that vLLM's workers would log, from the model's config alone."""

import copy
import gc
import os
from typing import Any, NoReturn
from unittest import mock

from ebbtide.doctor import stand_in_gpu, vllm_platform
from ebbtide.doctor.cards import Card, Code
from ebbtide.doctor.records import Job, Outcome
from ebbtide.doctor.refusals import explained
from ebbtide.engines.common import self_check
from ebbtide.engines.common.settings import SWITCH_VARIABLE
from ebbtide.engines.vllm import selection
from ebbtide.engines.vllm.versions import VLLM
from ebbtide.harness.child import Announce
from ebbtide.harness.reports import CommandError


def run(job: Job, announce: Announce) -> Outcome:
    announce("importing vLLM")
    gc.disable()  # The process is short-lived, and collecting slows vLLM's imports.
    prepare(job.card, job.code)
    return outcome_of(job.model, job.options, announce)


def prepare(card: Card, code: Code) -> None:
    stand_in_gpu.present(card, code)
    with explained("vLLM can't be imported"):
        if problem := VLLM.refusal_reason(allow_untested=True):
            raise CommandError(problem)
        vllm_platform.install()


def outcome_of(model: str, options: list[str], announce: Announce) -> Outcome:
    with explained("vLLM refuses the options"):
        arguments = _arguments(model, options)
    announce("reading the config")
    with explained(f"vLLM refuses {model} with these options"):
        config = _config(arguments)
    settings = selection.settings_of(config)
    if settings is None:
        raise CommandError("vLLM didn't load the plugin; run `ebbtide doctor` to see why")

    announce("building the model")
    with (
        explained(f"vLLM can't build {model} with these options"),
        mock.patch.object(self_check, "failure", return_value=None) as check,
    ):
        from ebbtide.doctor import vllm_stage, vllm_tables

        count = config.parallel_config.pipeline_parallel_size
        tables = vllm_tables.tables([vllm_stage.build(config, index) for index in range(count)])
    is_selected = selection.is_asked_for(arguments)
    return Outcome(VLLM.version(), tables, settings.require, is_selected, check.called)


def _arguments(model: str, options: list[str]) -> Any:
    """Takes every option of `vllm serve`, so that a server's line can be pasted."""
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser(add_help=False))
    parser.error = _refuse
    parsed = parser.parse_args([*options, "--model", model])
    if parsed.model_tag not in (None, model):
        _refuse(f"{parsed.model_tag} is neither an option nor an option's value")
    # No part depends on the tokenizer, which a reasoning parser would need.
    parsed.skip_tokenizer_init, parsed.reasoning_parser, parsed.reasoning_config = True, "", None
    return AsyncEngineArgs.from_cli_args(parsed)


def _config(arguments: Any) -> Any:
    """A server's config, with ebbtide selected whichever attention backend the options name."""
    from vllm.usage.usage_lib import UsageContext

    with mock.patch.dict(os.environ, {SWITCH_VARIABLE: "1"}):
        return copy.deepcopy(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _refuse(message: str) -> NoReturn:
    raise CommandError(f"vLLM refuses the options: {message}")
