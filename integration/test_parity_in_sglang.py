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


def test_a_planted_fault_fails_against_stock(parity, sglang_with_a_fault):
    check_fault_is_caught_against_stock(parity(QWEN, *OPTIONS, *MTP))
