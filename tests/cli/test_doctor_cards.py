"""The cards that `ebbtide doctor --gpu` knows, and the code that each would run."""

from types import SimpleNamespace

import pytest
import torch

from ebbtide.doctor import cards
from ebbtide.doctor.cards import Code
from ebbtide.ops.library import ARCHITECTURES

EVERY_TARGET = "sm_80 compute_80 sm_89 sm_90a sm_100a sm_103a sm_120"


@pytest.mark.parametrize("card", cards.CARDS, ids=lambda card: card.name)
def test_no_name_is_taken_for_another(card):
    assert cards.named(card.name.lower()) == card


@pytest.mark.parametrize(
    ("text", "name", "version"),
    [
        ("NVIDIA H100 80GB HBM3", "H100", "9.0"),
        ("NVIDIA A100-SXM4-80GB", "A100", "8.0"),
        ("dgx-spark", "DGX Spark", "12.1"),
        ("rtx4090", "RTX 4090", "8.9"),
        ("9.0a", "GPU", "9.0"),
        ("11.0", "GPU", "11.0"),
    ],
)
def test_other_spellings(text, name, version):
    card = cards.named(text)
    assert (card.name, card.version) == (name, version)


@pytest.mark.parametrize(
    ("gpu", "targets", "code"),
    [
        ("H100", EVERY_TARGET, Code(90, True)),
        ("A10", EVERY_TARGET, Code(80, False)),
        ("L4", EVERY_TARGET, Code(89, False)),
        ("GB300", EVERY_TARGET, Code(103, False)),
        ("GB10", EVERY_TARGET, Code(120, False)),
        ("11.0", EVERY_TARGET, Code(80, False)),
        ("H100", "sm_80 compute_80", Code(80, False)),
        ("B200", "sm_90a compute_90", Code(90, False)),
        ("B300", "sm_100f", Code(100, False)),
        ("B300", "sm_100a", Code(0, False)),
        ("H100", "sm_80", Code(0, False)),
        ("A100", "sm_89 compute_89", Code(0, False)),
    ],
)
def test_the_code_that_a_card_loads(gpu, targets, code):
    assert cards.code_for(cards.named(gpu), targets.split()) == code


def test_the_default_is_this_machines_gpu(monkeypatch):
    gpu = SimpleNamespace(name="X", major=8, minor=9, total_memory=2**31, multi_processor_count=7)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    assert cards.installed() == cards.Card("X", (8, 9), 2, 7)


@pytest.mark.gpu
def test_the_driver_loads_the_code_that_was_foreseen():
    loaded = Code(torch.ops.ebbtide._compiled_compute(0), torch.ops.ebbtide._has_warpgroup_mma(0))
    assert cards.code_for(cards.installed(), ARCHITECTURES) == loaded
