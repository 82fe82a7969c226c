"""What comes back from a child process."""

import atexit
import multiprocessing
import os
import time
from pathlib import Path

import pytest

from ebbtide.harness import child
from ebbtide.harness.reports import CommandError

pytestmark = pytest.mark.slow  # Each child imports torch.


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def work(job, announce):
    announce("starting")
    print("a line of log")
    if job == "crash":
        os._exit(7)
    if isinstance(job, Exception):
        raise job
    atexit.register(time.sleep, 600)
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)).start()
    return job, os.getpid(), os.environ["EBBTIDE"]


@pytest.mark.timeout(120)
def test_the_result_does_not_wait_for_a_shutdown_or_for_workers(monkeypatch):
    monkeypatch.setenv("EBBTIDE", "1")
    stages = []
    job, pid, switch = child.run(work, [1, 2], stages.append)
    assert switch == "0", "the user's variable would select ebbtide in a stock run"
    assert (job, stages) == ([1, 2], ["starting"])
    assert pid != os.getpid()


@pytest.mark.parametrize(
    ("job", "cause"),
    [(ValueError("no room"), "ValueError: no room"), ("crash", "its process ended with status 7")],
)
def test_a_failure_has_its_cause_and_log(job, cause):
    with pytest.raises(child.Failure) as caught:
        child.run(work, job, print)
    assert caught.value.cause == cause
    assert "a line of log" in caught.value.log


def test_bad_input_stops_the_command():
    with pytest.raises(CommandError, match="no such option"):
        child.run(work, CommandError("no such option"), print)
