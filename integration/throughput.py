"""Starts `vllm serve` on a released shape with random weights, and loads it with `bench serve`."""

import json
import os
import re
import time
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from tokenizers import Tokenizer, models, pre_tokenizers

from ebbtide.bench.engine import model_shapes, records, tuning
from ebbtide.bench.engine.in_vllm import PIPELINED_HOST
from ebbtide.bench.engine.records import Contender, Scenario
from servers import FLAG, serving


class Load(NamedTuple):
    input_tokens: int  # These two are means, and a request's lengths are within half of them.
    output_tokens: int
    concurrencies: tuple[int, ...]
    waves: int  # The total count of requests is this many times those in flight.


LOADS = {
    "chat": Load(256, 128, (1, 16, 64, 256), waves=2),
    "long context": Load(4096, 128, (1, 16, 256), waves=1),
}
WARM_UPS = [Load(64, 8, (1, 256), waves=1), Load(4096, 8, (1, 16), waves=1)]
LEAST_REQUESTS, MOST_RUNNING, LONGEST = 4, 256, 8192
FIGURES = ("output_throughput", "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms")
FLAGS = {
    Contender.EBBTIDE: [FLAG],
    Contender.VLLM: [],
    Contender.REPLAYSSM: ["--use-replayssm"],
}
SCENARIO_FLAGS = {
    Scenario.PLAIN: [f"--{name.replace('_', '-')}={x}" for name, x in PIPELINED_HOST.items()],
    Scenario.MTP: [f"--speculative-config={json.dumps(records.SYNTHETIC_MTP)}"],
}


def write_model(shape, folder):
    """The model has a word for every token, so that the server tokenises and detokenises."""
    model_shapes.write_config(shape, folder)
    words = {f"w{n}": n for n in range(model_shapes.SHAPES[shape]["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def measure(model, scenario, contender, log):
    options = [*FLAGS[contender], *SCENARIO_FLAGS[scenario]]
    options += ["--load-format=dummy", "--language-model-only"]
    options += [f"--max-num-seqs={MOST_RUNNING}", f"--max-model-len={LONGEST}"]
    job = records.Job(str(model), None, records.Workload(MOST_RUNNING), 0, [], scenario, contender)
    job = tuning.tuned(replace(job, tuned_batches=LOADS["chat"].concurrencies))
    tuned = {"VLLM_TUNED_CONFIG_FOLDER": job.tuned_settings} if job.tuned_settings else {}

    began = time.perf_counter()
    with (
        mock.patch.dict(os.environ, tuned),
        serving(log, "vllm.entrypoints.cli.main", "serve", model, *options) as server,
    ):
        start_seconds = time.perf_counter() - began
        for n, load in enumerate(WARM_UPS):
            drive(server.port, model, load, first_seed=10 * n)
        points = {
            name: drive(server.port, model, load, first_seed=100 * n)
            for n, (name, load) in enumerate(LOADS.items(), 1)
        }
    cache = re.findall(r"KV cache size: ([\d,]+) tokens", log.read_text())[-1]
    return {
        "start_seconds": round(start_seconds, 1),
        "cache_tokens": int(cache.replace(",", "")),
        "loads": points,
    }


def drive(port, model, load, first_seed):
    """The figures at each concurrency. Each has its own seed, so no prompt is cached."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, points = FlexibleArgumentParser(), []
    serve.add_cli_args(parser)
    for seed, concurrency in enumerate(load.concurrencies, first_seed):
        requests = max(load.waves * concurrency, LEAST_REQUESTS)
        options = {
            "base-url": f"http://127.0.0.1:{port}",
            "model": model,
            "dataset-name": "random",
            "random-input-len": load.input_tokens,
            "random-output-len": load.output_tokens,
            "random-range-ratio": 0.5,
            "num-prompts": requests,
            "max-concurrency": concurrency,
            "temperature": 0,
            "seed": seed,
            "extra-body": json.dumps({"seed": seed}),  # All servers then accept the same drafts.
        }
        given = [f"--{name}={value}" for name, value in options.items()]
        with mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
            result = serve.main(parser.parse_args([*given, "--ignore-eos", "--disable-tqdm"]))
        assert result["completed"] == requests, result
        work = {"concurrency": concurrency, "requests": requests}
        work |= {name: result[name] for name in ("total_input_tokens", "total_output_tokens")}
        points.append(work | {name: round(float(result[name]), 3) for name in FIGURES})
    return points
