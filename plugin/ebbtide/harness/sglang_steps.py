"""Times the steps of SGLang's schedulers on the CPU.

SGLang has no call into a scheduler. So a request asks to be timed by its ID, and each scheduler
writes its times to a file.
"""

import json
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ebbtide.engines.sglang import patches

RUN_BATCH = "sglang.srt.managers.scheduler:Scheduler.run_batch"
TIMED = "ebbtide-timed-"


class Step(NamedTuple):
    is_decode: bool  # or a verify
    host_microseconds: float


def timed_request_id() -> str:
    return TIMED + uuid.uuid4().hex


def run_scheduler(folder: Path, run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    patches.attach([patches.Patch(RUN_BATCH, _Timer(folder / str(os.getpid())))])
    run(*args, **kwargs)


def take(folder: Path) -> list[Step]:
    """One scheduler's steps since the last call."""
    files = sorted(folder.iterdir())
    steps = [Step(*json.loads(line)) for line in files[0].read_text().splitlines()]
    for file in files:
        file.unlink()
    return steps


class _Timer:
    """Waits for the GPU after each step, so that the rest of the scheduler's loop is host work."""

    def __init__(self, file: Path) -> None:
        self._file, self._idle_since = file, time.perf_counter()

    def __call__(
        self,
        run_batch: Callable[..., object],
        scheduler: Any,
        batch: Any,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        if not (batch.reqs and batch.reqs[0].rid.startswith(TIMED)):
            return run_batch(scheduler, batch, *args, **kwargs)
        is_decode = batch.forward_mode.is_decode()  # A verify changes the mode as it runs.
        result = run_batch(scheduler, batch, *args, **kwargs)
        step = Step(is_decode, (time.perf_counter() - self._idle_since) * 1e6)
        with self._file.open("a") as file:
            print(json.dumps(step), file=file)
        torch.cuda.synchronize()
        self._idle_since = time.perf_counter()
        return result
