"""`ebbtide doctor --model` prints the table that a real start-up gives."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

import workloads
from checkpoints import NEMOTRON, QWEN
from ebbtide.engines.common.table import DEFERRAL_PART
from ebbtide.engines.vllm import startup
from workloads import in_child, speculation

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# doctor takes a server's defaults, so the options name all that `workloads.start` would set.
SIZES = ["--max-num-seqs=24", "--max-model-len=2048", "--gpu-memory-utilization=0.02"]
SMALL, FP8_CACHE = "--kv-cache-memory-bytes=512M", "--kv-cache-dtype=fp8"
SCENARIOS = {
    "drafts and an FP8 cache": (QWEN, [speculation("mtp"), FP8_CACHE]),
    "Mamba-2 beside a named backend": (NEMOTRON, ["--attention-backend=TRITON_ATTN"]),
    "pooling": (QWEN, ["--runner=pooling", "--convert=embed"]),
}


def started_table(job, announce):
    """Runs in the engine's process."""
    layers = startup.parts(workloads.start(job).llm_engine.vllm_config)
    return [part._asdict() | {"layers": count} for part, count in layers.items()]


def previewed_table(model, options, **variables):
    command = [sys.executable, "-m", "ebbtide", "doctor", "--json", "--model", model, *options]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (stage,) = json.loads(done.stdout)["stages"]
    return stage["parts"]


def take_log_size(rows):
    """The log's tokens, requests and MiB. Only these depend on free memory, so they are removed."""
    (row,) = (row for row in rows if row["name"] == DEFERRAL_PART)
    return [int(x) for x in re.findall(r"\d+", row.pop("detail").replace(",", ""))]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_preview_is_the_start_up_table(scenario):
    folder, options = SCENARIOS[scenario]
    model, options = str(folder), [*SIZES, SMALL, *options]
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    on_this_gpu = previewed_table(model, options)
    hidden = previewed_table(model, [*options, "--gpu", capability], CUDA_VISIBLE_DEVICES="")
    started = in_child(started_table, workloads.Job(options, [], [], model=model))
    print(*started, "previewed:", *on_this_gpu, sep="\n")

    assert hidden == on_this_gpu
    size, limit = take_log_size(started), take_log_size(on_this_gpu)
    assert on_this_gpu == started
    assert bool(size) == (scenario != "pooling")
    assert all(own <= most for own, most in zip(size, limit, strict=True))
