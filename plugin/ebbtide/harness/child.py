"""Runs an engine in a process of its own, so that each one has the whole GPU."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

from ebbtide.engines.common.settings import SWITCH_VARIABLE
from ebbtide.harness.reports import CommandError

# A progress callback, which is given the name of each stage of the work as it begins.
Announce = Callable[[str], None]
Job = TypeVar("Job")
Result = TypeVar("Result")

STAGE_MARK = "ebbtide stage: "
LOG_LINES = 120  # An engine's own traceback can take 40, and its worker's cause comes before it.
# A job selects ebbtide by the engine's flag. The user's EBBTIDE=1 would select it in a stock run.
UNSELECTED = {SWITCH_VARIABLE: "0"}


class Failure(Exception):
    """The child gave no result. `log` is the end of what it printed."""

    def __init__(self, cause: str, log: str = "") -> None:
        super().__init__(cause)
        self.cause, self.log = cause, log


def run(work: Callable[[Job, Announce], Result], job: Job, announce: Announce) -> Result:
    """Calls `work` in a new process. A `CommandError` there is raised again here."""
    with tempfile.TemporaryDirectory() as folder:
        job_file, result_file = Path(folder, "job"), Path(folder, "result")
        job_file.write_bytes(pickle.dumps((work, job)))
        last_lines: deque[str] = deque(maxlen=LOG_LINES)
        program = f"from {__name__} import main; main()"
        with subprocess.Popen(
            [sys.executable, "-u", "-c", program, job_file, result_file],
            env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | os.environ | UNSELECTED,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as child:
            for line in child.stdout or ():
                if STAGE_MARK in line:
                    announce(line.partition(STAGE_MARK)[2].strip())
                else:
                    last_lines.append(line)
        if result_file.exists():
            result = pickle.loads(result_file.read_bytes())
        else:
            result = Failure(f"its process ended with status {child.returncode}")
    if isinstance(result, Failure):
        raise Failure(result.cause, "".join(last_lines))
    if isinstance(result, CommandError):
        raise result
    return result


def main() -> NoReturn:
    """Runs in the child. It exits without Python's teardown, in which an engine may be slow."""
    job_file, result_file = map(Path, sys.argv[1:])
    work, job = pickle.loads(job_file.read_bytes())
    try:
        result = work(job, lambda stage: print(STAGE_MARK + stage))
    except CommandError as error:
        result = error
    except Exception as error:
        traceback.print_exc()
        result = Failure(f"{type(error).__name__}: {error}".strip())
    result_file.write_bytes(pickle.dumps(result))
    for worker in multiprocessing.active_children():
        worker.terminate()
    os._exit(0)
