"""From a layer's description to its parts' rows in the start-up table, with no engine."""

import logging

import pytest
import torch

from ebbtide.engines.common import rules, self_check
from ebbtide.engines.common.layers import GDN, KDA, MAMBA, RecurrentLayer
from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.rules import FallbackReasons
from ebbtide.engines.common.settings import PARTS, Settings
from ebbtide.engines.common.table import ALL_STEPS, recurrent_parts

POOLS = torch.bfloat16, torch.float32
QWEN = RecurrentLayer(GDN, Heads(16, 32, 128, 128), torch.bfloat16, POOLS, 4, "silu", drafts=3)
NEMOTRON = QWEN._replace(family=MAMBA, heads=Heads(8, 96, 128, 80))
EVERY_PART = "step verify prefill log"


@pytest.fixture(autouse=True)
def _as_on_hopper(monkeypatch):
    monkeypatch.setattr(rules, "hopper_limit", lambda: None)


def decide(layer, from_engine=None, **settings):
    given = Settings(**settings), FallbackReasons(**from_engine or {})
    return rules.fallback_reasons(layer, *given, torch.device("cpu"), logging.getLogger())


def assert_only(reasons, parts, text):
    left = {
        part: reason for part, reason in reasons._replace(split=None)._asdict().items() if reason
    }
    assert list(left) == parts.split()
    assert all(text in reason for reason in left.values())


def test_released_shapes_are_served():
    assert {*map(decide, (QWEN, QWEN._replace(family=KDA), NEMOTRON))} == {FallbackReasons()}


@pytest.mark.parametrize(
    ("change", "parts", "text"),
    [
        ({"heads": Heads(30, 30, 48, 192)}, EVERY_PART, "head sizes 48 and 192"),
        ({"heads": Heads(30, 30, 96, 192)}, "prefill", "head sizes 96 and 192"),
        ({"heads": Heads(16, 32, 64, 128)}, "prefill", "aren't both 128"),
        ({"dtype": torch.float16}, "prefill", "--dtype bfloat16"),
        ({"pool_dtypes": (torch.bfloat16, torch.int8)}, EVERY_PART, "int8"),
        ({"conv_width": 5}, EVERY_PART, "conv width 5"),
        ({"conv_activation": "gelu"}, EVERY_PART, "gelu"),
        ({"drafts": 16}, EVERY_PART, "16 draft tokens"),
    ],
)
def test_a_delta_layers_limits(change, parts, text):
    assert_only(decide(QWEN._replace(**change)), parts, text)


@pytest.mark.parametrize(
    ("change", "parts", "text"),
    [
        ({"heads": Heads(8, 96, 512, 80)}, EVERY_PART, "state size 512"),
        ({"heads": Heads(8, 96, 24, 80)}, "log", "state size 24"),
        ({"heads": Heads(8, 96, 128, 8)}, "prefill log", "head size 8"),
        ({"conv_width": 5}, "prefill log", "conv width 5"),
        ({"dtype": torch.float32}, "prefill", "bfloat16 or float16"),
        ({"drafts": 16}, "log", "16 draft tokens"),
    ],
)
def test_mambas_step_takes_more_than_its_prefill_and_its_log(change, parts, text):
    assert_only(decide(NEMOTRON._replace(**change)), parts, text)


@pytest.mark.parametrize(
    ("part", "parts"),
    [("step", EVERY_PART), ("verify", "verify log"), ("prefill", "prefill"), ("log", "log")],
)
def test_an_engines_reason_reaches_the_parts_that_depend_on_it(part, parts):
    assert_only(decide(QWEN, {part: "an option"}), parts, "an option")


@pytest.mark.parametrize(
    ("layer", "settings", "text"),
    [
        (QWEN, {"split_state": False}, "switched off by split_state"),
        (QWEN._replace(pool_dtypes=(torch.bfloat16, torch.float16)), {}, "they aren't fp32"),
        (QWEN._replace(pool_dtypes=(torch.float32, torch.float32)), {}, "needs bfloat16"),
        (QWEN._replace(dtype=torch.float16), {}, "needs bfloat16"),
        (QWEN._replace(heads=Heads(30, 30, 96, 192)), {}, "heads of 96 by 192"),
        (QWEN._replace(heads=Heads(2, 16, 128, 128)), {}, "over 4 value heads"),
        (NEMOTRON._replace(heads=Heads(8, 96, 256, 80)), {}, "heads of 256 by 80"),
    ],
)
def test_the_table_says_why_states_are_not_split(layer, settings, text):
    parts = recurrent_parts("engine", layer.family, decide(layer, **settings), {}, "a log")
    assert parts[0].served_by == "ebbtide"
    assert parts[0].detail.startswith("a log; states not split: ")
    assert text in parts[0].detail


def test_a_setting_is_named_first_and_spares_the_self_check(monkeypatch):
    monkeypatch.setattr(self_check, "fallback_reason", lambda *where: "the check failed")
    assert_only(decide(QWEN), EVERY_PART, "the check failed")
    reasons = decide(QWEN._replace(conv_width=5), {"step": "an option"}, gdn_decode=False)
    assert_only(reasons, EVERY_PART, "switched off by gdn_decode")


def test_a_fault_in_mambas_prefill_costs_no_other_part(monkeypatch):
    faults = {"mamba prefill": "it faulted"}
    monkeypatch.setattr(self_check, "fallback_reason", lambda _, kernels, log: faults.get(kernels))
    assert_only(decide(NEMOTRON), "prefill", "it faulted")
    assert_only(decide(NEMOTRON, mamba_prefill=False), "prefill", "switched off by mamba_prefill")


def test_a_part_that_one_layer_lacks_is_lost_to_their_backend():
    layers = QWEN, QWEN._replace(heads=Heads(16, 32, 64, 64))
    assert_only(rules.merge(map(decide, layers)), "prefill", "64 and 64")


@pytest.mark.parametrize("family", [GDN, KDA, MAMBA], ids=lambda family: family.label)
def test_every_row_that_can_be_ours_can_be_required(family):
    parts = recurrent_parts("engine", family, FallbackReasons(), {ALL_STEPS: ""}, "")
    assert all((part.switch in PARTS) == (part.served_by == "ebbtide") for part in parts)


def test_decode_and_verify_can_have_rows_of_their_own():
    reasons = decide(QWEN, {"verify": "a tree"})
    parts = recurrent_parts("engine", GDN, reasons, {"decode": "a note", "verify": ""}, "")
    assert [part[:4] for part in parts] == [
        ("GDN decode", "ebbtide", "", "a note"),
        ("GDN verify", "engine", "a tree", ""),
        ("deferred state writes", "off", "a tree", ""),
        ("GDN prefill", "ebbtide", "", ""),
    ]


@pytest.mark.parametrize("layer", [QWEN, NEMOTRON, QWEN._replace(heads=Heads(30, 30, 96, 192))])
def test_on_hopper_no_layer_waits_for_the_self_check(layer, monkeypatch):
    monkeypatch.setattr(self_check, "unsupported_device_reason", lambda device: None)
    monkeypatch.setattr(self_check, "has_warpgroup_mma", lambda index: True)
    monkeypatch.setattr(self_check, "failure", lambda *where: "the check failed")
    given = Settings(), FallbackReasons(), torch.device("cuda", 0), logging.getLogger()
    assert rules.fallback_reasons(layer, *given).step is None


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(QWEN, None), (NEMOTRON, None), (QWEN._replace(heads=Heads(2, 4, 256, 128)), "it faulted")],
)
def test_a_fault_with_wide_heads_costs_no_other_layer(layer, reason, monkeypatch):
    monkeypatch.setattr(self_check, "unsupported_device_reason", lambda device: None)
    monkeypatch.setattr(self_check, "has_warpgroup_mma", lambda index: False)
    faults = {"wide delta": "it faulted"}
    monkeypatch.setattr(self_check, "failure", lambda device, kernels, _: faults.get(kernels))
    given = Settings(), FallbackReasons(), torch.device("cuda", 0), logging.getLogger()
    assert rules.fallback_reasons(layer, *given).step == reason
