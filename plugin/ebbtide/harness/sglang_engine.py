"""Starts SGLang from a user's options, with or without ebbtide, and profiles it."""

import argparse
import gzip
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from ebbtide.engines.sglang.selection import PHASE_FIELDS
from ebbtide.harness.probe import Profile, kernel_name
from ebbtide.harness.reports import CommandError

SPARE_TOKENS = 64  # SGLang keeps some of its context for drafts.
FLUSHING_PROMPT = [0] * 16


def refuse_reserved(options: list[str], command: str) -> None:
    """Refuses the option that `arguments` sets itself."""
    if any(option.rpartition("=")[2].lower() == "ebbtide" for option in options):
        raise CommandError(f"{command} selects ebbtide itself, where needed; drop that option")


def arguments(model: str, options: list[str], selected: bool, **defaults: object) -> Any:
    """`ServerArgs`, in which the user's `options` override `defaults`."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    parser = _Parser()
    ServerArgs.add_cli_args(parser)
    parser.set_defaults(**defaults)
    parsed = parser.parse_args([*options, "--model-path", model])
    if selected:  # The user's attention backend moves to the options for each phase.
        for phase in PHASE_FIELDS:
            setattr(parsed, phase, getattr(parsed, phase) or parsed.attention_backend)
        parsed.attention_backend = "ebbtide"
    return ServerArgs.from_cli_args(parsed)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"SGLang refuses the options: {message}")


@contextmanager
def running(server_arguments: Any, run_scheduler: Callable[..., None] | None) -> Iterator[Any]:
    """An engine whose scheduler processes call `run_scheduler`, or SGLang's own with None."""
    from sglang.srt.entrypoints.engine import Engine

    class ProbedEngine(Engine):
        run_scheduler_process_func = staticmethod(
            run_scheduler or Engine.run_scheduler_process_func
        )

    engine = ProbedEngine(server_args=server_arguments)
    try:
        yield engine
    finally:
        engine.shutdown()


def profiles(engine: Any, work: Callable[[], object]) -> list[Profile]:
    """What each scheduler's GPU runs during `work`."""
    with tempfile.TemporaryDirectory() as folder:
        engine.start_profile(output_dir=folder, activities=["GPU"], with_stack=False)
        work()
        engine.stop_profile()
        # A request passes through every pipeline stage, so each has then written its trace.
        engine.generate(input_ids=[FLUSHING_PROMPT], sampling_params=[{"max_new_tokens": 1}])
        return [_read_trace(file) for file in sorted(Path(folder).glob("*.gz"))]


def _read_trace(file: Path) -> Profile:
    launches: Counter[str] = Counter()
    microseconds: dict[str, float] = {}
    for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]:
        if event.get("cat") == "kernel":
            name = kernel_name(event["name"])
            launches[name] += 1
            microseconds[name] = microseconds.get(name, 0) + event["dur"]
    return Profile(dict(launches), microseconds)
