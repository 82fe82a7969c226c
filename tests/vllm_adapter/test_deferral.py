"""Whether an engine defers its state writes, and what the log may take from its cache."""

import json
import pkgutil
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from engine_configs import UNKNOWN_CONNECTOR, make_config, make_gdn, mtp
from releases import plan_caches
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.v1.core import kv_cache_planning
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine import core
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from ebbtide.bench.engine import model_shapes
from ebbtide.engines.common.table import DEFERRAL_PART, log_table, part_of
from ebbtide.engines.vllm import logger, startup, versions
from ebbtide.engines.vllm.layers.families import recurrent_layers
from ebbtide.engines.vllm.layers.gdn import EbbtideGatedDeltaNet
from ebbtide.engines.vllm.state_log import deferral
from ebbtide.engines.vllm.state_log.model_state import DeferringModelState
from ebbtide.engines.vllm.state_log.plan import LogPlan, RowBytes

pytestmark = pytest.mark.usefixtures("single_rank")
GIB = 2**30


def make_worker(config, layers=1):
    with torch.device("meta"):
        for n in range(layers):
            make_gdn(EbbtideGatedDeltaNet, config, f"layers.{n}.gdn")
    state = MambaHybridModelState(config, torch.nn.Module(), None, torch.device("cpu"))
    runner = SimpleNamespace(model_state=state, is_last_pp_rank=True)
    return SimpleNamespace(vllm_config=config, model_runner=runner)


class Planner:
    """vLLM's own cache planning, for a released shape."""

    def __init__(self, shape, folder, **options):
        model = str(model_shapes.write_config(shape, folder))
        self.config = config = make_config(model, attention_backend="ebbtide", **options)
        kinds = config.model_config.hf_text_config.layer_types
        self.worker = make_worker(config, kinds.count("linear_attention"))
        self.report = deferral.row_bytes_or_reason(self.worker)

        # An attention block is the fewest tokens that fill a state's page.
        cache, gdn = config.cache_config, recurrent_layers(config)
        cache.mamba_page_size_padded, cache.kv_cache_layout = None, "LBHNC"
        with set_current_vllm_config(config):
            token = 2 * 4 * 256 * 2
            page = gdn["layers.0.gdn"].get_kv_cache_config(config).spec.page_size_bytes
            cache.block_size = cache.mamba_block_size = -(-page // (16 * token)) * 16
            cache.mamba_page_size_padded = cache.block_size * token
            self.layers = {name: layer.get_kv_cache_config(config) for name, layer in gdn.items()}
        spec = AttentionSpec(cache.block_size, num_kv_heads=4, head_size=256, dtype=torch.bfloat16)
        for n in range(kinds.count("full_attention")):
            self.layers[f"layers.{n}.attention"] = FullAttentionManager.layer_config(spec)
        self.groups = kv_cache_planning.get_global_kv_cache_groups(config, [self.layers])

    def stock(self, *memory):
        arguments = (self.config, [self.layers] * len(memory), list(memory), self.groups)
        return plan_caches(*arguments)

    def ours(self, *memory, reports=None, is_mixed=False):
        layers, reports = [self.layers] * len(memory), reports or [self.report] * len(memory)
        decision, *rest = deferral.decide(
            self.config, layers, list(memory), self.groups, reports, is_mixed
        )
        return plan_caches(self.config, layers, *rest), decision

    @contextmanager
    def planning(self):
        """Calls the planner as the engine core does, with our one worker."""
        executor = SimpleNamespace(collective_rpc=lambda f, args=(): [f(self.worker, *args)])
        engine = SimpleNamespace(model_executor=executor)
        with deferral.planning(engine):
            plan = getattr(core, versions.installed().planner)
            plan(self.config, [self.layers], [9 * GIB], self.groups)
            yield engine

    def starts(self, plan, memory):
        try:
            return plan(memory)[0].num_blocks >= self.config.scheduler_config.max_num_seqs
        except ValueError:
            return False


def cache_bytes(cache):
    return cache.kv_cache_tensors[0].size


def draft_blocks(cache):
    policies = (group.manager_config.params for group in cache.kv_cache_groups)
    return max(getattr(policy, "num_speculative_blocks", 0) for policy in policies)


@pytest.mark.parametrize("state", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", ["qwen3.5-9b", "qwen3.5-27b"])
def test_plain_decode_gives_up_at_most_a_twentieth(shape, state, tmp_path):
    planner = Planner(shape, tmp_path, max_num_seqs=1024, mamba_ssm_cache_dtype=state)
    for memory in (52 * GIB, 110 * GIB):
        ((ours,), log), (stock,) = planner.ours(memory), planner.stock(memory)
        assert isinstance(log, LogPlan) or stock.num_blocks < 1.02 * 1024
        assert ours.num_blocks >= 0.95 * stock.num_blocks
        assert cache_bytes(ours) + getattr(log, "nbytes", 0) <= memory


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(("requests", "length"), [(256, 4096), (32, 200_000)])
def test_whatever_starts_on_stock_starts(requests, length, drafts, tmp_path):
    speculation = mtp(drafts) if drafts else None
    planner = Planner(
        "qwen3.5-27b",
        tmp_path,
        max_num_seqs=requests,
        max_model_len=length,
        speculative_config=speculation,
    )
    capacities = set()
    for memory in range(12 * GIB, 15 * GIB, GIB // 40):
        if planner.starts(planner.stock, memory):
            assert planner.starts(lambda available: planner.ours(available)[0], memory)
            (cache,), log = planner.ours(memory)
            assert draft_blocks(cache) == (0 if isinstance(log, LogPlan) else drafts)
            capacities.add(getattr(log, "capacity", None))
    if drafts and length > 4096:  # the longest request's draft blocks pay for the log
        assert capacities == {16}
    else:  # it shrinks step by step, and then goes
        assert None in capacities
        assert len(capacities) > 3


def test_graphs_that_are_not_yet_measured_get_their_room(tmp_path):
    planner = Planner("qwen3.5-27b", tmp_path, max_num_seqs=32, max_model_len=200_000)
    assert isinstance(planner.ours(14 * GIB)[1], LogPlan)
    planner.config.cache_config.enable_extensible_kv_cache = True
    assert "no memory is left" in planner.ours(14 * GIB)[1]
    assert isinstance(planner.ours(17 * GIB)[1], LogPlan)


def test_a_fixed_number_of_blocks_leaves_the_log_only_what_is_unclaimed(tmp_path):
    planner = Planner("qwen3.5-9b", tmp_path, max_num_seqs=1024)
    (stock,) = planner.stock(50 * GIB)
    planner.config.cache_config.num_gpu_blocks_override = stock.num_blocks
    assert "no memory is left" in planner.ours(50 * GIB)[1]
    (ours,), log = planner.ours(52 * GIB)
    assert ours.num_blocks == stock.num_blocks
    assert 51 * GIB < cache_bytes(ours) + log.nbytes <= 52 * GIB


def test_an_instance_without_a_cache_starts(tmp_path):
    """One that only runs the image encoder still builds the GDN layers, on the meta device."""
    planner = Planner("qwen3.5-9b", tmp_path)
    planner.layers, planner.groups = {}, []
    assert planner.ours(0)[1] == "this instance keeps no recurrent state"


def test_ranks_decide_together(tmp_path):
    planner = Planner("qwen3.5-9b", tmp_path, speculative_config=mtp())
    caches, log = planner.ours(40 * GIB, 20 * GIB)
    assert [draft_blocks(cache) for cache in caches] == [0, 0]
    assert all(cache_bytes(cache) + log.nbytes <= 20 * GIB for cache in caches)

    caches, reason = planner.ours(40 * GIB, 20 * GIB, reports=[planner.report, "one rank can't"])
    assert reason == "one rank can't"
    assert [draft_blocks(cache) for cache in caches] == [3, 3]


def test_pipeline_stages_each_pay_for_their_own_layers(tmp_path):
    """The second stage has the attention layers alone."""
    planner = Planner("qwen3.5-9b", tmp_path, speculative_config=mtp(), max_num_seqs=64)
    config, names = planner.config, list(planner.layers)
    config.parallel_config.pipeline_parallel_size = 3
    stages = [{x: planner.layers[x] for x in own} for own in (names[:6], names[24:], names[6:24])]
    rows = [RowBytes(*(x * quarters // 4 for x in planner.report)) for quarters in (1, 0, 3)]
    sizes, memory = [64 * (16 * row.entry + row.cursor) for row in rows], [9 * GIB] * 3
    log, left, groups = deferral.decide(config, stages, memory, planner.groups, rows, False)
    assert (log.rows, log.capacity, log.nbytes) == (64, 16, sizes[2])
    assert left == [9 * GIB - size for size in sizes]
    caches = plan_caches(config, stages, left, groups)
    assert all(cache_bytes(cache) <= free for cache, free in zip(caches, left, strict=True))
    assert [draft_blocks(cache) for cache in caches] == [0, 0, 0]


def test_a_stage_without_recurrent_layers_starts_and_costs_no_warning(log):
    config = make_config(attention_backend="ebbtide", enable_prefix_caching=True)
    config.parallel_config.pipeline_parallel_size = 2
    worker = make_worker(config, layers=0)
    assert deferral.row_bytes_or_reason(worker) == RowBytes()
    state = worker.model_runner.model_state
    empty_cache = SimpleNamespace(kv_cache_groups=[])
    with pytest.raises(AssertionError, match="no mamba layers"):
        state.initialize_kv_cache(empty_cache, None)
    startup.allow_a_stage_without_states(worker)
    startup.finish(worker, LogPlan(8, 16, 2**20))
    state.initialize_kv_cache(empty_cache, None)
    assert type(state) is MambaHybridModelState
    log_table(logger, {part_of("vLLM", "attention", None, "any"): 1}, may_serve_nothing=True)
    assert log.level == "INFO"


def test_the_plan_travels_from_the_engine_core_to_the_table(tmp_path):
    planner = Planner("qwen3.5-9b", tmp_path)
    with planner.planning():
        assert type(planner.worker.model_runner.model_state) is DeferringModelState
    (part,) = (part for part in startup.parts(planner.config) if part.name == DEFERRAL_PART)
    assert part.served_by == "ebbtide"
    assert part.detail == "16 tokens for each of 16 requests, 75 MiB; states split"


def test_a_late_refusal_names_the_log(tmp_path):
    planner = Planner("qwen3.5-9b", tmp_path)
    with pytest.raises(ValueError, match=r"state log takes 0\.07 GiB"), planner.planning():
        raise ValueError("too little memory after warm-up")


def test_a_required_log_that_cannot_be_had_stops_the_engine_core(tmp_path):
    extra = {"ebbtide": {"require": ["deferred_state", "gdn_decode"]}}
    planner = Planner("qwen3.5-9b", tmp_path, additional_config=extra)
    planner.config.kv_transfer_config = UNKNOWN_CONNECTOR
    refusal = "^ebbtide: deferred_state is required, but isn't ebbtide's: the KV connector [^.]*$"
    with pytest.raises(RuntimeError, match=refusal), planner.planning():
        pass
    planner.config.kv_transfer_config = None
    with planner.planning():
        assert type(planner.worker.model_runner.model_state) is DeferringModelState


def on(part, **fields):
    def change(worker):
        target = getattr(worker.vllm_config, part) if part else worker.vllm_config
        for name, value in fields.items():
            assert hasattr(target, name)
            setattr(target, name, value)

    return change


def with_drafts_in_stages(worker):
    config = worker.vllm_config
    config.speculative_config = make_config(speculative_config=mtp()).speculative_config
    config.parallel_config.pipeline_parallel_size = 2
    config.scheduler_config.async_scheduling = False


class SpecialState(MambaHybridModelState):
    pass


REFUSED = {
    "switched off by deferred_state": lambda w: w.vllm_config.additional_config.update(
        ebbtide={"deferred_state": False}
    ),
    "drafts in a pipeline need async scheduling": with_drafts_in_stages,
    "pooling": on("model_config", runner_type="pooling"),
    "ExampleConnector is unknown": on("", kv_transfer_config=UNKNOWN_CONNECTOR),
    "microbatches": on("parallel_config", enable_dbo=True),
    "prefill context parallelism": on("parallel_config", prefill_context_parallel_size=2),
    "elastic EP": on("parallel_config", enable_elastic_ep=True),
    "fault recovery": on("parallel_config", enable_fault_tolerance=True),
    "specialized decode": on("kernel_config", monokernel=True),
    "keeps its state in SpecialState": lambda w: setattr(
        w.model_runner.model_state, "__class__", SpecialState
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_defer_says_why(reason):
    worker = make_worker(make_config(attention_backend="ebbtide"))
    assert isinstance(deferral.row_bytes_or_reason(worker), RowBytes)
    REFUSED[reason](worker)
    assert reason in deferral.row_bytes_or_reason(worker)


@pytest.mark.parametrize("name", ["kimi_k3:KimiK3", "glm5next:Glm5Next", "qwen4_exp:Qwen4Exp"])
def test_a_models_own_runner_state_defers_and_keeps_its_methods(name):
    package, prefix = name.split(":")
    kind = pkgutil.resolve_name(f"vllm.models.{package}.nvidia.model_state:{prefix}ModelState")
    config = make_config(attention_backend="ebbtide", hf_overrides={"ple_layer_ids": []})
    worker, model = make_worker(config), torch.nn.Module()
    model.specialized_decode_config = model.specialized_decode = None
    worker.model_runner.model_state = state = kind(config, model, None, torch.device("cpu"))
    assert isinstance(deferral.row_bytes_or_reason(worker), RowBytes)
    if package == "kimi_k3":
        model.specialized_decode = object()
        assert "keeps its state in KimiK3ModelState" in deferral.row_bytes_or_reason(worker)

    DeferringModelState.adopt(state, LogPlan(1, 1, 1))
    assert type(state).__mro__[1:4] == (DeferringModelState, kind, MambaHybridModelState)


def test_glms_specialized_steps_are_in_the_table_until_its_policy_drops_them():
    from vllm.models.glm5next.nvidia.model_state import Glm5NextModelState
    from vllm.models.glm5next.nvidia.specialized_decode.policy import Policy

    worker, model = make_worker(make_config(attention_backend="ebbtide")), torch.nn.Module()
    model.specialized_decode_config, model.specialized_decode = None, SimpleNamespace(kda={0: 0})
    config = worker.vllm_config
    worker.model_runner.model_state = Glm5NextModelState(config, model, None, torch.device("cpu"))
    reason = deferral.row_bytes_or_reason(worker)
    steps, log, _ = startup.finish(worker, reason)
    assert steps.detail == "vLLM's specialized decode takes the steps of small batches"
    assert log.fallback_reason == reason

    remedy = json.loads(re.search("{.*}", reason)[0])
    assert not Policy(remedy["policy"]).enabled("kda")
    model.specialized_decode.kda = {}
    assert isinstance(deferral.row_bytes_or_reason(worker), RowBytes)


def deferral_rows(config):
    parts = startup.parts(config).items()
    return {part.fallback_reason: count for part, count in parts if part.name == DEFERRAL_PART}


def test_other_layers_cost_ours_only_the_draft_blocks(tmp_path):
    planner = Planner("qwen3.5-9b", tmp_path, speculative_config=mtp())
    config = planner.config
    config.compilation_config.static_forward_context["conv"] = object.__new__(ShortConv)
    odd = recurrent_layers(config)["layers.0.gdn"]
    odd.heads = odd.heads._replace(value_heads=2 * odd.heads.value_heads)
    share = deferral.row_bytes_or_reason(planner.worker).entry / planner.report.entry
    assert round(24 * share, 2) == 23
    assert deferral.has_unlogged_layers(planner.worker)

    (cache,), log = planner.ours(20 * GIB, is_mixed=True)
    assert (draft_blocks(cache), log.keeps_draft_blocks) == (3, True)
    startup.tell_layers(config, log)
    assert not odd.is_deferred
    assert deferral_rows(config) == {
        "": 23,
        "the log is for layers of another shape": 1,
        "ShortConv runs on vLLM's kernels": 1,
    }


def test_a_model_of_other_layers_alone_says_why():
    worker = make_worker(make_config(attention_backend="ebbtide"), layers=0)
    assert deferral.row_bytes_or_reason(worker) == "the model has no recurrent layer"
    worker.vllm_config.compilation_config.static_forward_context["conv"] = object.__new__(ShortConv)
    assert deferral.row_bytes_or_reason(worker) == "ShortConv runs on vLLM's kernels"
