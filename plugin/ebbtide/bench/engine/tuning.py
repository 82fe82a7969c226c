"""Tunes stock vLLM's Mamba-2 kernel for a shape that it ships no launch settings for."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ebbtide.bench.engine.records import DRAFTS, Contender, Job
from ebbtide.bench.peers import mamba
from ebbtide.bench.suites.mamba import Shape
from ebbtide.harness import child


def tuned(job: Job) -> Job:
    """Tunes only for stock vLLM on random weights, since settings go in the model's folder."""
    if job.contender is not Contender.VLLM or not job.random_weights:
        return job
    if "mamba_head_dim" not in _config(job):
        return job
    job = replace(job, tuned_settings=str(Path(job.model, job.scenario)))
    if not Path(str(job.tuned_settings)).exists():  # An earlier turn may have tuned.
        child.run(write_settings, job, lambda stage: None)
    return job


def write_settings(job: Job, announce: child.Announce) -> None:
    """Times a step at each batch size. This runs in a child process."""
    from vllm.model_executor.layers.mamba.ops import mamba_ssm

    config, settings = _config(job), {}
    heads, dim, dstate = (
        config[n] for n in ("mamba_num_heads", "mamba_head_dim", "ssm_state_size")
    )
    tokens = 1 + DRAFTS if job.has_drafts else 1
    for batch in sorted({*job.tuned_batches, 1, job.workload.requests}):
        step = Shape(tokens, batch, "float32", heads, dim, dstate).draw("cuda", 0)
        if mamba.is_tuned(step["state"]):
            return
        rows, warps = mamba.fastest_launch(step)
        settings[batch * heads] = {"BLOCK_SIZE_M": rows, "num_warps": warps}
    name = mamba_ssm.get_ssm_config_file_name(
        dim, dstate, "float32", mamba_ssm.get_ssm_device_name()
    )
    file = Path(str(job.tuned_settings), name)
    file.parent.mkdir()
    file.write_text(json.dumps(settings))


def _config(job: Job) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(Path(job.model, "config.json").read_text())
    return config
