"""Makes many previews in one child process, since importing SGLang takes most of their time."""

import gc
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from ebbtide.doctor import in_sglang, stand_in_gpu
from ebbtide.harness.reports import CommandError

SLOW_IMPORTS = ("ebbtide.doctor.sglang_stage", "ebbtide.engines.sglang.attention.choice")
NETWORK = ("socket.bind", "socket.connect", "socket.getaddrinfo", "socket.gethostbyname")


def run_each(cases, announce):
    """`cases` has a job and its variables, by name. Gives each one's outcome or error."""
    gc.disable()
    first, _ = next(iter(cases.values()))
    in_sglang.prepare(first.card, first.code)
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    sys.addaudithook(end_at_any_socket)
    results = {}
    for name, case in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as server:
            results[name] = server.submit(run_one, *case).result()
    return results


def end_at_any_socket(event, arguments):
    """SGLang could catch an exception."""
    if event in NETWORK:
        print(event, arguments, flush=True)
        os._exit(1)


def run_one(job, variables):
    os.environ.update(variables)
    stand_in_gpu.present(job.card, job.code)
    try:
        return in_sglang.outcome_of(job.model, job.options, lambda stage: None)
    except CommandError as error:
        return error
