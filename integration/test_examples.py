"""The examples that need an engine or the evaluation harness."""

import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from checkpoints import QWEN

pytestmark = pytest.mark.slow
EVALUATE = str(Path(__file__).parents[1] / "examples" / "evaluate.py")
SMALL = "kv_cache_memory_bytes=1000000000,gpu_memory_utilization=0.05,max_num_seqs=32"


def test_the_local_tasks_tell_a_trained_model():
    results = runpy.run_path(EVALUATE)["evaluate"](
        "hf", pretrained=str(QWEN), device="cpu", dtype="float32", batch_size=16
    )
    scores = results["results"]
    assert scores["help_perplexity"]["bits_per_byte,none"] < 2.5  # an untrained one needs about 4
    assert scores["help_completion"]["chrf,none"] > 5


@pytest.mark.gpu
def test_the_harness_scores_alike_with_the_flag():
    def evaluate(options):
        command = [sys.executable, EVALUATE, QWEN, options]
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout[-5000:]
        return done.stdout

    def score(log, metric):
        return float(re.search(rf"\|{metric} *\|[^|]*\| *([\d.]+)", log)[1])

    with ThreadPoolExecutor() as pool:
        ours, stock = pool.map(evaluate, [SMALL, f"{SMALL},attention_backend=None"])
    print(*(log[log.rindex("Tasks") :] for log in (stock, ours)))
    served = [bool(re.search("GDN decode and verify +3 +ebbtide", log)) for log in (ours, stock)]
    assert served == [True, False]
    # Greedy answers diverge where two tokens nearly tie.
    for metric, share in (("bits_per_byte", 0.002), ("chrf", 0.1)):
        assert score(ours, metric) == pytest.approx(score(stock, metric), rel=share)
