"""The shapes and each contender's run, against vLLM's real configs and cache arithmetic."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import vllm
from vllm.usage.usage_lib import UsageContext
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, ManagerConfig

from ebbtide.bench.engine import in_vllm, model_shapes
from ebbtide.bench.engine.records import Contender, Figure, Job, Scenario, Workload, contenders
from ebbtide.engines.vllm.selection import settings_of
from ebbtide.harness import probe, vllm_engine
from ebbtide.harness.reports import CommandError

pytestmark = pytest.mark.slow
QWEN = str(Path(__file__).parents[2] / "integration/models/qwen3_5")
REAL = Job(QWEN, list(range(2000)), Workload(), 3, [], Scenario.MTP, Contender.VLLM)
MODEL_TYPES = {shape: config["model_type"] for shape, config in model_shapes.SHAPES.items()}
RUNS = [
    (shape, scenario, contender)
    for shape, model_type in (MODEL_TYPES | {None: "qwen3_5_text"}).items()
    for scenario in Scenario
    for contender in contenders(scenario, model_type)
]


def random_job(folder, shape=model_shapes.DEFAULT, **changes):
    return replace(REAL, model=str(model_shapes.write_config(shape, folder)), text=None, **changes)


class Configured(Exception):
    pass


def config_of(job):
    """Starts the job's `LLM`, as far as its config."""

    def stop(engine_args, usage_context):
        raise Configured(engine_args.create_engine_config(usage_context))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LLMEngine, "from_engine_args", stop)
        with pytest.raises(Configured) as caught:
            vllm_engine.start(in_vllm.engine_arguments(job))
    return caught.value.args[0]


def a_cache():
    """900 blocks. A request takes one for every 400 tokens, and five for its states."""
    states = MambaManager.Params(enable_prefix_caching=True, num_speculative_blocks=3)
    managers = [(FullAttentionManager, FullAttentionManager.Params()), (MambaManager, states)]
    return KVCacheConfig(900, [], [KVCacheGroup({}, ManagerConfig(*m), 400) for m in managers])


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("qwen3.5-0.8b", 0.75),
        ("qwen3.5-9b", 8.95),
        ("qwen3.5-27b", 26.9),
        ("nemotron-3-nano-4b", 3.97),
    ],
)
def test_a_shapes_language_model_has_its_size(shape, billions, tmp_path):
    config = transformers.AutoConfig.from_pretrained(model_shapes.write_config(shape, tmp_path))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert round(model.num_parameters() / 1e9, 2) == billions


def test_the_9b_shape_is_the_default_of_transformers(tmp_path):
    folder = model_shapes.write_config("qwen3.5-9b", tmp_path)
    ours = transformers.AutoConfig.from_pretrained(folder).to_dict()
    default = transformers.Qwen3_5TextConfig().to_dict()
    sizes = [name for name in default if name.endswith(("_size", "_dim", "_heads", "_layers"))]
    assert len(sizes) >= 12
    for name in [*sizes, "layer_types", "tie_word_embeddings"]:
        assert ours[name] == default[name], name


@pytest.mark.parametrize(("shape", "scenario", "contender"), RUNS)
def test_every_contenders_config(shape, scenario, contender, tmp_path):
    job = random_job(tmp_path, shape) if shape else REAL
    config = config_of(replace(job, scenario=scenario, contender=contender))
    assert bool(settings_of(config)) == (contender is Contender.EBBTIDE)
    assert config.cache_config.use_replayssm == (contender is Contender.REPLAYSSM)
    assert config.cache_config.mamba_ssm_cache_dtype == "float32"
    assert (config.scheduler_config.max_num_seqs, config.model_config.max_model_len) == (128, 1000)
    assert (config.load_config.load_format == "dummy") == bool(shape)
    assert config.model_config.skip_tokenizer_init == bool(shape)
    assert resolve_obj_by_qualname(config.parallel_config.worker_extension_cls) is probe.Probe
    assert config.cache_config.cache_dtype == ("fp8" if scenario is Scenario.PROMPT else "auto")
    assert config.num_speculative_tokens == (0 if scenario in ("plain", "prompt") else 3)
    assert bool(config.kv_transfer_config) == (scenario in ("offloading", "decode-server"))
    if scenario is Scenario.MTP:
        rates = config.speculative_config.synthetic_acceptance_rates
        assert 1 + sum(rates) == pytest.approx(2.8) if shape else rates is None


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--use_replayssm", "drop --use-replayssm"),
        ("--speculative-config.method=ngram", "drop --speculative-config"),
        ("--spec-tokens=2", "drop --spec-tokens"),
        ("--max-model-len=79", "too short for requests of 80 tokens"),
        ("--max-num-seqs=many", "vLLM refuses the options"),
    ],
)
def test_options_that_would_spoil_the_comparison(option, message):
    with pytest.raises(CommandError, match=message):
        in_vllm.engine_arguments(replace(REAL, engine_options=[option]))


@pytest.mark.parametrize(
    ("changes", "max_model_len", "blocks"),
    [
        ({}, 1000, 8),
        ({"workload": Workload(input_tokens=4000)}, 4068, 16),
        ({"engine_options": ["--max-model-len=200"]}, 200, 6),
    ],
)
def test_capacity_is_vllms_figure_at_1000_tokens(changes, max_model_len, blocks):
    config = config_of(replace(REAL, **changes))
    assert in_vllm.requests_that_fit(config, a_cache()) == 900 / 8
    assert config.model_config.max_model_len == max_model_len
    assert get_kv_cache_capacity(config, a_cache())[1] == 900 / blocks


class Runner:
    """A step takes 3 ms on the bench's clock, and its GPU work 50."""

    now = 0.0

    def execute_model(self):
        Runner.now += 0.002

    def sample_tokens(self):
        Runner.now += 0.001

    @staticmethod
    def synchronize():
        Runner.now += 0.05


class Engine:
    """Answers as an `LLM` with its core in the process does."""

    def __init__(self, arguments, missing=0, cached=0):
        config = arguments.create_engine_config(UsageContext.LLM_CLASS)
        scheduler = SimpleNamespace(kv_cache_config=a_cache())
        core = SimpleNamespace(vllm_config=config, scheduler=scheduler)
        self.llm_engine = SimpleNamespace(engine_core=SimpleNamespace(engine_core=core))
        self.model_config, self.missing, self.cached = config.model_config, missing, cached
        self.worker, self.requests = probe.Probe(), []
        self.worker.vllm_config, self.worker.model_runner = config, Runner()

    def collective_rpc(self, method):
        return [getattr(self.worker, method)()]

    def generate(self, prompts, params, use_tqdm):
        answers = []
        self.worker.model_runner.execute_model(), self.worker.model_runner.sample_tokens()
        for prompt, own in zip(prompts, params, strict=True):
            assert (own.temperature, own.ignore_eos) == (0, True)
            ids = prompt["prompt_token_ids"]
            self.requests.append((tuple(ids), own.seed))
            answer = vllm.CompletionOutput(0, "", [0] * (own.max_tokens - self.missing), None, None)
            fields = "", None, ids, None, [answer], True
            answers.append(vllm.RequestOutput(*fields, num_cached_tokens=self.cached))
        return answers


@pytest.fixture
def run(monkeypatch):
    events = [
        SimpleNamespace(key=key, count=2, device_time_total=microseconds)
        for key, microseconds in [
            ("void ebbtide::(anonymous namespace)::step<1>(Params)", 5.0),
            ("void ebbtide::(anonymous namespace)::step<4>(Params)", 7.0),
            ("cudaGraphLaunch", 0),
        ]
    ]
    profiler = SimpleNamespace(start=list, stop=list, key_averages=lambda: events)
    monkeypatch.setattr(torch.profiler, "profile", lambda activities: profiler)
    monkeypatch.setattr(torch.cuda, "synchronize", Runner.synchronize)
    monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=lambda: Runner.now))
    monkeypatch.setattr(os, "environ", os.environ.copy())  # A run sets variables.

    def run(job, **faults):
        engine = Engine(in_vllm.engine_arguments(job), **faults)
        monkeypatch.setattr(vllm_engine, "start", lambda arguments: engine)
        return in_vllm.run(job, print), engine.requests

    return run


@pytest.mark.parametrize("random_weights", [True, False])
def test_contenders_get_the_same_requests_and_none_twice(random_weights, run, tmp_path):
    job = random_job(tmp_path) if random_weights else REAL
    result, requests = run(job)
    assert requests == run(replace(job, contender=Contender.EBBTIDE))[1]
    prompts = {prompt for prompt, seed in requests}
    assert Counter(map(len, prompts)) == {16: 128 * (1 + 3 + 3 + 1) + (1 + 3), 960: 16 * (1 + 3)}
    assert [len(seconds) for seconds in result.seconds.values()] == [3, 3, 3]
    assert (result.cache_blocks, result.requests_that_fit) == (900, 112.5)
    assert result.step_microseconds == {Figure.HOST: pytest.approx(3000)}
    assert result.profile == ({"ebbtide::step": 4}, {"ebbtide::step": 12})


@pytest.mark.parametrize(
    ("fault", "message"),
    [("missing", "only 0 of 128 requests produced 64"), ("cached", "came from the prefix cache")],
)
def test_a_batch_that_did_less_work_is_not_timed(fault, message, run):
    with pytest.raises(RuntimeError, match=message):
        run(REAL, **{fault: 1})


@pytest.mark.parametrize("own", [{}, {"TRITON_CACHE_DIR": "/own"}])
def test_contenders_share_their_triton_kernels(own, run):
    os.environ.pop("TRITON_CACHE_DIR", None)
    os.environ |= own | {"VLLM_CACHE_ROOT": "/caches"}
    run(replace(REAL, repeats=1))
    assert os.environ["TRITON_CACHE_DIR"] == ("/own" if own else "/caches/triton")


def test_prompts_that_the_engine_is_too_short_for_are_left_out(run):
    result, _ = run(replace(REAL, engine_options=["--max-model-len=200"]))
    assert list(result.seconds) == [Figure.SPEED, Figure.ONE_REQUEST]


def test_a_decode_server_spends_no_time_filling_pages(run, monkeypatch):
    from vllm.distributed import kv_transfer
    from vllm.distributed.kv_transfer.kv_connector.v1 import decode_bench_connector as bench

    connector = object.__new__(bench.DecodeBenchConnector)
    connector.connector_worker = object.__new__(bench.DecodeBenchConnectorWorker)
    connector.connector_worker.kv_caches = None
    connector._connector_metadata = bench.DecodeBenchConnectorMetadata({"request": (([1],), 15)})
    monkeypatch.setattr(kv_transfer, "get_kv_transfer_group", lambda: connector)
    with pytest.raises(AssertionError, match="before filling"):
        connector.start_load_kv(None)
    run(replace(REAL, scenario=Scenario.DECODE_SERVER, repeats=1), cached=15)
    connector.start_load_kv(None)
