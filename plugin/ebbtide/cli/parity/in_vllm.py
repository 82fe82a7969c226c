"""One parity run in vLLM, in a process of its own, so that each engine has the whole GPU."""

import math
import os
import pickle
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter, deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ebbtide.cli.output import CommandError, installed_version
from ebbtide.cli.parity.records import SHORTEST_PROMPT, Announce, Job, Run, Sample
from ebbtide.vllm import startup

STAGE_MARK = "ebbtide stage: "
SHORTEST_ANSWER, LONGEST_ANSWER = 128, 384
FOLLOW_UP = 8  # tokens of text between an answer and the next one


def require_usable(engine_options: list[str]) -> None:
    if not installed_version("vllm"):
        raise CommandError(
            "vLLM isn't installed; add the `vllm` extra or use --engine transformers"
        )
    if not torch.cuda.is_available():
        raise CommandError("vLLM needs a GPU, and none was found; use --engine transformers")
    for option in engine_options:
        if re.search(r'(^|=)ebbtide$|"ebbtide"\s*[,}]', option, re.IGNORECASE):
            raise CommandError(f"parity selects ebbtide itself, for one run of two; drop {option}")
        if re.match("--worker.extension.cls", option):
            raise CommandError("parity sets --worker-extension-cls itself")


def run(job: Job, announce: Announce) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        job_file, run_file = Path(folder, "job"), Path(folder, "run")
        job_file.write_bytes(pickle.dumps(job))
        last_lines: deque[str] = deque(maxlen=40)
        with subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, job_file, run_file],
            env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | os.environ,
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
        if not run_file.exists():
            which = "with" if job.selected else "without"
            raise CommandError(f"vLLM failed {which} ebbtide:\n{''.join(last_lines)}")
        return pickle.loads(run_file.read_bytes())


class Probe:
    """A vLLM worker extension, which sees what runs on the GPU."""

    vllm_config: Any

    def ebbtide_start_profile(self) -> None:
        self._ebbtide_profile = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CUDA]
        )
        self._ebbtide_profile.start()

    def ebbtide_stop_profile(self) -> dict[str, int]:
        torch.cuda.synchronize()
        self._ebbtide_profile.stop()
        kernels: Counter[str] = Counter()
        for event in self._ebbtide_profile.key_averages():
            if event.device_time_total:
                name = event.key.removeprefix("void ").replace("(anonymous namespace)::", "")
                kernels[name.partition("<")[0].partition("(")[0]] += event.count
        return dict(kernels)

    def ebbtide_notes(self) -> list[str]:
        parts = startup.parts(self.vllm_config)
        return [f"{part.name}: {part.why_not_ours}" for part in parts if part.why_not_ours]


def _engine_arguments(job: Job) -> Any:
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(usage="ebbtide parity [vLLM options]"))
    # Fewer rows than requests, so that prefills keep joining decodes in mixed batches.
    longest = job.longest_prompt + 2 * LONGEST_ANSWER + FOLLOW_UP
    parser.set_defaults(max_num_seqs=32, max_model_len=longest)
    options = [*job.engine_options, "--model", job.model]
    options += ["--worker-extension-cls", "ebbtide.cli.parity.in_vllm.Probe"]
    arguments = EngineArgs.from_cli_args(parser.parse_args(options))
    attention = arguments.attention_config
    if job.selected and (arguments.attention_backend or attention.backend):
        kinds = attention.backend_per_kind | {"mamba": "ebbtide"}
        arguments.attention_config = replace(attention, backend_per_kind=kinds)
    elif job.selected:
        arguments.attention_backend = "ebbtide"
    return arguments


def _generate(llm: Any, prompts: list[list[int]], each: list[dict[str, int]]) -> list[Any]:
    from vllm import SamplingParams

    params = [SamplingParams(ignore_eos=True, detokenize=False, **own) for own in each]
    return list(llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False))


def _sample(llm: Any, prompts: list[list[int]], rng: random.Random, result: Run) -> None:
    """Pairs of answers add up to the same length, so the total is known in advance."""
    lengths = [rng.randint(SHORTEST_ANSWER, LONGEST_ANSWER) for _ in prompts[::2]]
    lengths += [SHORTEST_ANSWER + LONGEST_ANSWER - length for length in lengths]
    each = [{"max_tokens": n, "seed": rng.getrandbits(31), "logprobs": 0} for n in lengths]
    for prompt, request in zip(prompts, _generate(llm, prompts, each), strict=True):
        answer = request.outputs[0]
        logprobs = _of_tokens(answer.token_ids, answer.logprobs)
        result.samples.append(Sample(prompt, list(answer.token_ids), logprobs))
        result.cached_tokens += request.num_cached_tokens or 0


def _of_tokens(tokens: list[int], logprobs: Any) -> list[float]:
    return [entry[token].logprob for token, entry in zip(tokens, logprobs, strict=True) if entry]


def _run_here(job: Job, announce: Announce) -> Run:
    from vllm import LLM

    announce("starting")
    llm, result, rng = LLM.from_engine_args(_engine_arguments(job)), Run(), random.Random(0)

    def stretch(length: int) -> list[int]:
        start = rng.randint(0, len(job.text) - length)
        return job.text[start : start + length]

    announce("sampling")
    pairs_per_turn = math.ceil(job.tokens / 2 / (SHORTEST_ANSWER + LONGEST_ANSWER))
    prompts = [
        stretch(rng.randint(SHORTEST_PROMPT, job.longest_prompt)) for _ in range(2 * pairs_per_turn)
    ]
    _sample(llm, prompts, rng, result)
    announce("sampling second turns")  # which the prefix cache can serve
    turns = [first.prompt + first.tokens + stretch(FOLLOW_UP) for first in result.samples]
    _sample(llm, turns, rng, result)

    announce("perplexity")
    windows = job.windows()
    scored = _generate(llm, windows, [{"max_tokens": 1, "prompt_logprobs": 0}] * len(windows))
    for window, request in zip(windows, scored, strict=True):
        result.text_logprobs += _of_tokens(window, request.prompt_logprobs)

    llm.collective_rpc("ebbtide_start_profile")
    each = [{"max_tokens": 2 + n % 7} for n in range(48)]
    _generate(llm, [stretch(FOLLOW_UP) for _ in each], each)
    result.kernels = llm.collective_rpc("ebbtide_stop_profile")[0]
    result.notes = llm.collective_rpc("ebbtide_notes")[0]
    return result


if __name__ == "__main__":
    _job = pickle.loads(Path(sys.argv[1]).read_bytes())
    _result = _run_here(_job, lambda stage: print(STAGE_MARK + stage))
    Path(sys.argv[2]).write_bytes(pickle.dumps(_result))
