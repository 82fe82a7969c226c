"""`ebbtide doctor --model --engine sglang` prints the table that a real server logs and exports."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
import torch

from checkpoints import NEMOTRON, QWEN
from servers import serving
from test_sglang import FP8, MTP, SMALL

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang"),
]

SIZES = [*SMALL, "--max-running-requests=4", "--context-length=1024", "--enable-metrics"]
SCENARIOS = {
    "drafts and an FP8 cache in pages": (QWEN, [*MTP, *FP8, "--page-size=64"]),
    "an FP8 cache alone": (QWEN, FP8),
    "Mamba-2 beside a named backend": (NEMOTRON, [*MTP, *FP8, "--attention-backend=triton"]),
}


def previewed_table(model, options, **variables):
    command = [sys.executable, "-m", "ebbtide", "doctor", "--json", "--engine=sglang"]
    command += ["--model", model, *options]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (stage,) = json.loads(done.stdout)["stages"]
    return stage["table"]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_preview_is_sglangs_logged_table(scenario, tmp_path, monkeypatch):
    monkeypatch.setenv("EBBTIDE", "1")
    folder, options = SCENARIOS[scenario]
    model, options, log = str(folder), [*SIZES, *options], tmp_path / "log"
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    on_this_gpu = previewed_table(model, options)
    hidden = previewed_table(model, [*options, "--gpu", capability], CUDA_VISIBLE_DEVICES="")
    with serving(log, "sglang.launch_server", f"--model-path={model}", *options) as call:
        logged, metrics = log.read_text(), call("/metrics").read().decode()

    assert hidden == on_this_gpu
    assert "served by" in on_this_gpu
    _, found, rest = logged.partition(on_this_gpu + "\n")
    assert found, f"previewed:\n{on_this_gpu}\nlogged:\n{logged}"
    assert not rest.startswith("  "), rest  # the logged table has no more rows
    assert re.search('^ebbtide:layers{.*served_by="ebbtide".*} [34]', metrics, re.MULTILINE)
