"""Parity in SGLang with the stock engine as the reference."""

import pytest

import test_sglang
from checkpoints import NEMOTRON, QWEN
from test_parity import AGAINST_STOCK, check_against_stock, check_fault_is_caught_against_stock
from test_sglang import MTP, SMALL

pytestmark = test_sglang.pytestmark
OPTIONS = ["--engine=sglang", "--longest-prompt=500", *SMALL, AGAINST_STOCK]


@pytest.mark.parametrize(("model", "options"), [(QWEN, MTP), (NEMOTRON, [])], ids=["gdn", "mamba"])
def test_against_stock(model, options, parity):
    check_against_stock(parity(model, *OPTIONS, *options))


def test_a_planted_fault_fails_against_stock(parity, tmp_path, monkeypatch):
    plugin = tmp_path / "fault-0.dist-info"  # so that each scheduler plants it
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: fault\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[sglang.srt.plugins]\nfault = planted_sglang_fault:register\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    check_fault_is_caught_against_stock(parity(QWEN, *OPTIONS, *MTP))
