"""Layers that share an AttentionPlan get the results that they would get without one."""

from dataclasses import replace

import pytest
import torch
from op_checks import ints

from ebbtide import AttentionPlan, paged_attention
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.ops import attention
from ebbtide.ops.library import has_warpgroup_mma

pytestmark = pytest.mark.usefixtures("needs_float8")
# Decodes beside prefills, with fewer work items than CTAs and with more. Both split some units.
FEW = AttentionCase(((1, 900), (40, 4000), (4, 70), (100, 100)), poisoned=False)
MANY = AttentionCase(((1, 900), (40, 30_000), *[(100, 300)] * 40), poisoned=False)
VERIFIES = AttentionCase(((16, 5000), *[(16, 300), (3, 40)] * 40), poisoned=False)


def layers_of(case, device):
    layers = [replace(case, seed=seed).draw(device) for seed in range(3)]
    lengths = {name: layers[0][name] for name in ("seq_lens", "cu_seqlens")}
    scales = torch.tensor([0.5, 1, 3], device=device)
    return [a | lengths | {"v_scale": scale} for a, scale in zip(layers, scales, strict=True)]


def assert_as_without_a_plan(layers):
    for a in layers:
        assert torch.equal(a["out"], paged_attention(**a | {"out": None}))


def run_with_one_plan(layers):
    plan = AttentionPlan()
    for a in layers:
        paged_attention(**a, plan=plan)


def test_layers_share_a_plan(device):
    layers = layers_of(FEW, device)
    run_with_one_plan(layers)
    assert_as_without_a_plan(layers)


@pytest.mark.parametrize(
    ("tokens", "group", "is_given"), [(12, 4, False), (13, 4, True), (16, 1, False), (17, 1, True)]
)
def test_only_work_that_may_be_queued_gets_the_plans_memory(tokens, group, is_given):
    plan = AttentionPlan()
    paged_attention(**AttentionCase(((tokens, 20),), group=group).draw("cpu"), plan=plan)
    assert bool(plan._memory) == is_given


@pytest.mark.gpu
@pytest.mark.parametrize("case", [FEW, MANY, VERIFIES], ids=["few", "many", "verifies"])
def test_only_the_first_layer_plans(case):
    layers = layers_of(case, "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run_with_one_plan(layers)
        torch.cuda.synchronize()
    assert sum(
        "prefill_plan_kernel" in each.name for each in profile.events()
    ) == has_warpgroup_mma(0)
    assert_as_without_a_plan(layers)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda a: {"window": 50},
        lambda a: {"causal": False},
        lambda a: {"split_keys": False},
        lambda a: {"seq_lens": a["seq_lens"] * 2},
        lambda a: {"block_table": a["block_table"][:, :100]},
        lambda a: {name: a[name][:, :4] for name in ("q", "out")},
        lambda a: {name: a[name][..., :64] for name in ("q", "out", "k_cache", "v_cache")},
    ],
)
@pytest.mark.parametrize("position", [0, 1])
def test_a_layer_that_is_unlike_the_others_plans_for_itself(change, position):
    layers = layers_of(FEW, "cuda")
    layers[position] |= change(layers[position])
    run_with_one_plan(layers)
    assert_as_without_a_plan(layers)


@pytest.mark.gpu
def test_temporary_lengths_are_not_taken_for_each_other():
    layers, plan = layers_of(FEW, "cuda"), AttentionPlan()
    for index, a in enumerate(layers):
        paged_attention(**a | {"seq_lens": a["seq_lens"] + 200 * index}, plan=plan)
    assert_as_without_a_plan(
        a | {"seq_lens": a["seq_lens"] + 200 * i} for i, a in enumerate(layers)
    )


@pytest.mark.gpu
def test_a_queue_may_outgrow_the_plan(monkeypatch):
    monkeypatch.setattr(attention, "PLAN_BYTES", 64)
    layers = layers_of(MANY, "cuda")
    run_with_one_plan(layers)
    assert_as_without_a_plan(layers)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [FEW, VERIFIES], ids=["few", "verifies"])
@pytest.mark.parametrize("warms_up", [False, True])
def test_a_graph_plans_at_each_replay(warms_up, case):
    layers, plan, stream = layers_of(case, "cuda"), AttentionPlan(), torch.cuda.Stream()
    torch.cuda.synchronize()
    if warms_up:
        with torch.cuda.stream(stream):
            paged_attention(**layers[0], plan=plan)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for a in layers:
            paged_attention(**a, plan=plan)
    for share in (1, 3):
        keys = [max(tokens, keys // share) for tokens, keys in case.sequences]
        layers[0]["seq_lens"].copy_(ints(keys, "cuda"))
        graph.replay()
        assert_as_without_a_plan(layers)
