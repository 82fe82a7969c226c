"""An op can be a thread's first CUDA work."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from op_checks import DELTA_OPS, MAMBA_OPS, assert_same_bytes, draw, restore, snapshot

from ebbtide import paged_attention
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase

pytestmark = pytest.mark.gpu


def check_in_a_new_thread(op, arguments):
    """The first call leaves torch's allocator with all that the second needs."""
    before = snapshot(arguments)
    op(**arguments)
    expected = snapshot(arguments)
    restore(arguments, before)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(op, **arguments).result()
    assert_same_bytes(arguments, expected)


@pytest.mark.parametrize(
    ("kind", "case"),
    [*((kind, DeltaCase) for kind in DELTA_OPS), *((kind, MambaCase) for kind in MAMBA_OPS)],
)
def test_a_recurrent_op(kind, case):
    check_in_a_new_thread(*draw(kind, case((16, 15)), "cuda"))


@pytest.mark.usefixtures("needs_float8")
@pytest.mark.parametrize("tokens", [1, 100])
def test_attention(tokens):
    arguments = AttentionCase(((tokens, 200),)).draw("cuda")
    check_in_a_new_thread(paged_attention, arguments | {"out": torch.empty_like(arguments["q"])})
