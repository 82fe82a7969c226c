"""`bench engine --engine sglang`, against SGLang's real arguments, requests and hooks."""

import gzip
import json
import os
import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import override_platform
from sglang.srt.sampling.sampling_params import SamplingParams

from ebbtide.bench.engine import in_sglang, model_shapes
from ebbtide.bench.engine.records import (
    Contender,
    Figure,
    Job,
    Scenario,
    Workload,
    contenders,
    is_mamba,
)
from ebbtide.engines.sglang import patches
from ebbtide.engines.sglang.selection import settings_of
from ebbtide.harness import sglang_steps
from ebbtide.harness.reports import CommandError

SGLANG = Contender.SGLANG
MODEL_TYPES = {
    x: model_shapes.SHAPES[x]["model_type"] for x in ("qwen3.5-9b", "nemotron-3-nano-4b")
}
RUNS = [
    (shape, scenario, contender)
    for shape, model_type in MODEL_TYPES.items()
    for scenario in (Scenario.PLAIN, Scenario.MTP, Scenario.PROMPT)
    for contender in contenders(scenario, model_type, SGLANG)
]


def a_job(folder, shape="qwen3.5-9b", scenario=Scenario.MTP, contender=SGLANG, options=()):
    model, load = str(model_shapes.write_config(shape, folder)), Workload.standard(scenario)
    job = Job(model, None, load, 3, ["--device=cuda", *options], scenario, contender)
    return replace(job, stock=SGLANG, is_mamba=is_mamba(MODEL_TYPES[shape]))


@pytest.mark.parametrize(("shape", "scenario", "contender"), RUNS)
def test_sglang_takes_every_contenders_options(shape, scenario, contender, tmp_path):
    arguments = in_sglang.server_arguments(a_job(tmp_path, shape, scenario, contender))
    with override_platform(has_flashinfer=True):
        arguments.resolve_once()
    view, is_replayssm = resolved_view(arguments), contender is Contender.REPLAYSSM
    assert bool(settings_of(arguments)) == (contender is Contender.EBBTIDE)
    assert view.enable_linear_replayssm == (is_replayssm and scenario is Scenario.PLAIN)
    assert view.enable_linear_replayssm_spec == (is_replayssm and scenario is Scenario.MTP)
    assert view.disable_radix_cache == view.enable_linear_replayssm
    assert not view.disable_overlap_schedule
    assert view.speculative_num_draft_tokens == (4 if scenario is Scenario.MTP else None)
    assert view.max_running_requests == Workload.standard(scenario).requests
    assert (view.kv_cache_dtype == "fp8_e4m3") == (scenario is Scenario.PROMPT)


@pytest.mark.parametrize(("shape", "layers"), [("qwen3.5-9b", 24), ("nemotron-3-nano-4b", 21)])
def test_sglang_finds_a_shapes_recurrent_layers(shape, layers, tmp_path):
    config = ModelConfig(str(model_shapes.write_config(shape, tmp_path))).hf_text_config
    found = config.mamba_layer_ids if "nemotron" in shape else config.linear_layer_ids
    assert len(found) == layers


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--enable-linear-replayssm", "drop --enable-linear-replayssm"),
        ("--speculative-algorithm=NGRAM", "drop --speculative-algorithm"),
        ("--context-length=100", "must be at least 144"),
        ("--max-running-requests=many", "SGLang refuses the options"),
    ],
)
def test_options_that_would_spoil_the_comparison(option, message, tmp_path):
    with pytest.raises(CommandError, match=message):
        in_sglang.server_arguments(a_job(tmp_path, options=[option]))


class Clock:
    now = 0.0

    @staticmethod
    def advance(seconds):
        Clock.now += seconds


class ToyEngine:
    """A batch is a prefill and three decodes. A decode takes the host 2 ms, and 10 µs a request.

    It starts its scheduler function in this process, so the timer wraps `Scheduler.run_batch`.
    """

    missing = cached = 0

    def start(self, server_args):
        server_args.resolve_once()
        self.arguments, self.kernels, self.is_frozen = server_args, [], False
        model_config = ModelConfig.from_server_args(server_args)
        self.tokenizer_manager = SimpleNamespace(model_config=model_config)
        pickle.loads(pickle.dumps(self.run_scheduler_process_func))()

    def freeze_gc(self):
        self.is_frozen = True

    def generate(self, input_ids, sampling_params, rid=None):
        assert self.is_frozen  # as a server's heap is
        request = GenerateReqInput(input_ids=input_ids, sampling_params=sampling_params, rid=rid)
        request.normalize_batch_and_arguments()
        requests = [request[i] for i in range(len(input_ids))]
        Clock.advance(1)  # The scheduler was idle.
        for mode in (ForwardMode.EXTEND, *[ForwardMode.DECODE] * 3):
            Clock.advance(0.002)
            scheduler.Scheduler.run_batch(self, SimpleNamespace(reqs=requests, forward_mode=mode))
        wanted = SamplingParams(**requests[0].sampling_params).max_new_tokens
        info = {"completion_tokens": wanted - self.missing, "cached_tokens": self.cached}
        return [{"meta_info": info}] * len(requests)

    def run_batch(self, batch):
        batch.forward_mode = ForwardMode.TARGET_VERIFY
        Clock.advance(1e-5 * len(batch.reqs))
        self.kernels.append({"cat": "kernel", "name": "step(int)", "dur": 5.0 * len(batch.reqs)})

    def start_profile(self, output_dir, **options):
        self.trace, self.kernels = Path(output_dir, "TP-0.trace.json.gz"), []

    def stop_profile(self):
        self.trace.write_bytes(gzip.compress(json.dumps({"traceEvents": self.kernels}).encode()))

    def get_server_info(self):
        state = {"effective_max_running_requests_per_dp": 78}
        pools = {"max_total_num_tokens": 200_000, "internal_states": [state]}
        return self.arguments.resolved_dict() | pools


def no_scheduler():
    pass


@pytest.fixture
def toy_engine(monkeypatch):
    for name in ("freeze_gc", "generate", "start_profile", "stop_profile", "get_server_info"):
        monkeypatch.setattr(Engine, name, getattr(ToyEngine, name))
    for name in ("missing", "cached"):
        monkeypatch.setattr(Engine, name, 0, raising=False)
    monkeypatch.setattr(Engine, "__init__", ToyEngine.start)
    monkeypatch.setattr(Engine, "shutdown", lambda engine: None)
    monkeypatch.setattr(scheduler, "run_scheduler_process", no_scheduler)
    monkeypatch.setattr(scheduler.Scheduler, "run_batch", ToyEngine.run_batch)
    monkeypatch.setattr(sglang_steps, "time", SimpleNamespace(perf_counter=lambda: Clock.now))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: Clock.advance(0.05))
    monkeypatch.setenv("SGLANG_SIMULATE_ACC_LEN", "-1")
    yield
    target = sglang_steps.RUN_BATCH.replace(":", ".")
    patches._registered.discard(target)
    HookRegistry._patched.discard(target)
    HookRegistry._hooks.pop(target, None)


def test_a_run_reports_a_steps_host_and_gpu_time(toy_engine, tmp_path):
    run = in_sglang.run(a_job(tmp_path), print)
    assert os.environ["SGLANG_SIMULATE_ACC_LEN"] == "3"
    assert [len(seconds) for seconds in run.seconds.values()] == [3, 3, 3]
    assert run.step_microseconds == pytest.approx(
        {
            Figure.HOST: 3280,
            Figure.GPU: 640,
            Figure.ONE_REQUEST_HOST: 2010,
            Figure.ONE_REQUEST_GPU: 5,
        }
    )
    assert run.profile == ({"step": 4}, {"step": 4 * 640})
    assert (run.requests_that_fit, run.cache_blocks * run.block_tokens) == (78, 200_000)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("missing", "only 0 of 128 requests produced 64"), ("cached", "came from the prefix cache")],
)
def test_a_batch_that_did_less_work_is_not_timed(fault, message, toy_engine, monkeypatch, tmp_path):
    monkeypatch.setattr(Engine, fault, 1)
    with pytest.raises(RuntimeError, match=message):
        in_sglang.run(a_job(tmp_path), print)
