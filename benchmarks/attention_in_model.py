"""Times Qwen3.5-9B's shape in vLLM, with MTP and long contexts, with and without `fp8_attention`.

The two engines are up at once, which takes about 115 GiB. Each computes the prompts once. Then they
take turns to continue them from the prefix cache. It fails if our attention is slower in either.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from side_by_side import in_turns, started

from ebbtide.bench.engine import model_shapes
from ebbtide.bench.engine.batches import TimeBatch
from ebbtide.bench.engine.records import Contender, Job, Scenario, Workload

PROMPTS = Workload(requests=32, input_tokens=30_000, output_tokens=1)
ANSWERS = replace(PROMPTS, output_tokens=512)
WARM_UP = Workload(requests=32, input_tokens=2000, output_tokens=16)
OPTIONS = ["--kv-cache-dtype=fp8", "--kv-cache-memory-bytes=34G", "--gpu-memory-utilization=0.1"]
PAIRS = 3


def job_for(model: str, fp8_attention: bool) -> Job:
    settings = {"require": ["fp8_attention"]} if fp8_attention else {"fp8_attention": False}
    options = [*OPTIONS, "--additional-config", json.dumps({"ebbtide": settings})]
    return Job(model, None, ANSWERS, 1, options, Scenario.MTP, Contender.EBBTIDE, same_prompts=True)


def report(sides: Sequence[TimeBatch]) -> bool:
    """Prints a table, and returns whether the first side was at least as fast in each row."""
    rows = {"The prompts": (PROMPTS, 1), "512 tokens more for each": (ANSWERS, PAIRS)}
    print(f"| Batch, on an {torch.cuda.get_device_name()} | With | Without | Speed-up |")
    print("|---|---|---|---|")
    is_faster = True
    for name, (workload, pairs) in rows.items():
        ours, theirs = map(statistics.median, zip(*in_turns(sides, workload, pairs), strict=True))
        print(f"| {name} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.3f} |", flush=True)
        is_faster &= ours <= theirs
    return is_faster


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = str(model_shapes.write_config("qwen3.5-9b", Path(folder)))
        sides = [stack.enter_context(started(job_for(model, ours))) for ours in (True, False)]
        for time_batch in sides:
            time_batch(WARM_UP)
        return int(not report(sides))


if __name__ == "__main__":
    sys.exit(main())
