"""Starts vLLM from a user's options, with or without ebbtide."""

import re
from dataclasses import replace
from typing import Any, NoReturn

from ebbtide.harness.probe import Probe
from ebbtide.harness.reports import CommandError

# Holding each engine keeps Python from collecting it, which would start vLLM's slow shutdown.
_started: list[Any] = []


def refuse_reserved(options: list[str], command: str) -> None:
    """Refuses the options that `arguments` sets itself."""
    for option in options:
        if re.search(r'(^|=)ebbtide$|"ebbtide"\s*[,}]', option, re.IGNORECASE):
            raise CommandError(f"{command} selects ebbtide itself, where needed; drop {option}")
        if re.match("--worker.extension.cls", option):
            raise CommandError(f"{command} sets --worker-extension-cls itself")


def arguments(model: str, options: list[str], selected: bool, **defaults: object) -> Any:
    """`EngineArgs` whose workers have the probe. The user's `options` override `defaults`."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = _refuse
    parser.set_defaults(**defaults)
    ours = ["--model", model, "--worker-extension-cls", f"{Probe.__module__}.{Probe.__name__}"]
    parsed = EngineArgs.from_cli_args(parser.parse_args([*options, *ours]))
    attention = parsed.attention_config
    if selected and (parsed.attention_backend or attention.backend):
        # The user's attention backend stays, so ebbtide is selected for the recurrent layers only.
        kinds = attention.backend_per_kind | {"mamba": "ebbtide"}
        parsed.attention_config = replace(attention, backend_per_kind=kinds)
    elif selected:
        parsed.attention_backend = "ebbtide"
    return parsed


def start(engine_arguments: Any) -> Any:
    from vllm import LLM

    _started.append(LLM.from_engine_args(engine_arguments))
    return _started[-1]


def _refuse(message: str) -> NoReturn:
    raise CommandError(f"vLLM refuses the options: {message}")
