"""The deferred step's kernel for short steps of one head, in each layout that it is built for."""

import pytest
import torch
from op_checks import FLOATS, assert_correct, ints, restore, snapshot

from ebbtide import deferred_delta_step
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.ops.log import MAX_ENTRIES

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_smoke]

# Each layout's fields, and the most tokens that the kernel takes in it.
LAYOUTS = {
    "GDN": ({}, 4),
    "KDA": ({"decay": "bounded", "gate": "sigmoid"}, 4),
    "KDA with 7 drafts": ({"decay": "channel"}, 8),
    "OLMo": ({"key_dim": 96, "value_dim": 192}, 4),
}
every_layout = pytest.mark.parametrize(("layout", "most"), LAYOUTS.values(), ids=LAYOUTS)


def every_length(most, **fields):
    """Sequences of 0 to `most` tokens, whose logs have every length."""
    lengths = tuple((n + 1) % (most + 1) for n in range(MAX_ENTRIES + 1))
    return DeltaCase(lengths, slot_columns=most, key_heads=1, **fields)


@every_layout
@pytest.mark.parametrize("state_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("group", [1, 3])
def test_every_length_of_step_and_log(layout, most, group, state_dtype):
    case = every_length(most, **layout, group=group, state_dtype=state_dtype, fp8=group == 3)
    assert_correct(deferred_delta_step, case.deferred("cuda"))


@every_layout
def test_padding_in_a_cluster(layout, most):
    a = every_length(most, **layout, group=2).deferred("cuda")
    a["slots"][0], a["log_rows"][1] = -1, 10**6
    assert_correct(deferred_delta_step, a)


@every_layout
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("decodes", [True, False])
@pytest.mark.parametrize("heads", [1, 8], ids=["few heads", "a full GPU"])
@pytest.mark.parametrize("group", [1, 2])
def test_the_kernel_for_long_steps_gives_the_same_bits(
    layout, most, group, heads, decodes, state_dtype
):
    """Given `cu_seqlens` alone, the host must expect steps as long as the log."""
    lengths = (1 if decodes else most,) * (MAX_ENTRIES + 1)
    case = DeltaCase(
        lengths, key_heads=2 * heads // group, group=group, **layout, state_dtype=state_dtype
    )
    a = case.deferred("cuda")
    before, written = snapshot(a), oracle.expected(deferred_delta_step, a)
    results = []
    for starts in (None, ints(range(0, sum(lengths) + 1, lengths[0]), "cuda")):
        restore(a, before)
        deferred_delta_step(**a, cu_seqlens=starts)
        results.append({name: oracle.by_name(a)[name].clone() for name in written})
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
