"""Makes many previews in one child process, since importing vLLM takes most of each one's time."""

import os
from unittest import mock

from ebbtide.doctor import in_vllm, stand_in_gpu
from ebbtide.harness.reports import CommandError


def run_each(cases, announce):
    """`cases` has a job and its variables, by name. Gives each one's outcome or error."""
    first, _ = next(iter(cases.values()))
    in_vllm.prepare(first.card, first.code)
    results = {}
    for name, (job, variables) in cases.items():
        stand_in_gpu.present(first.card, job.code)  # vLLM remembers the card
        try:
            with mock.patch.dict(os.environ, variables):
                results[name] = in_vllm.outcome_of(job.model, job.options, announce)
        except CommandError as error:
            results[name] = error
    return results
