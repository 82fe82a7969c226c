"""Each rank's share of the released models' layers, under tensor parallelism."""

import pytest
from op_checks import assert_correct, draw
from prefill_checks import check_normed

from ebbtide.checks import attention_oracle, prefill_oracle
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase

pytestmark = pytest.mark.gpu

# Key heads, value heads and the gate: Qwen3.5 from 0.8B to 397B, Kimi-Linear, GLM-5.3, Kimi-K3.
DELTA = [(16, heads, "head") for heads in (16, 32, 48, 64)]
DELTA += [(32, 32, "channel"), (64, 64, "bounded"), (96, 96, "bounded")]
# Groups, heads, dim and dstate: Nemotron, Granite 4, Falcon-H1 and Mamba2-2.7B.
MAMBA = [(8, heads, 64, 128) for heads in (64, 128, 256)]
MAMBA += [(8, 256, 64, 256), (8, 128, 80, 128), (8, 96, 80, 128)]
MAMBA += [(1, heads, 64, 128) for heads in (48, 64, 80, 128)]
MAMBA += [(1, 48, 64, 256), (1, 32, 128, 256), (1, 24, 128, 256), (2, 32, 128, 256)]
# KV heads, query heads and head size, of the same models.
ATTENTION = [(2, 8, 256), (2, 16, 256), (4, 16, 256), (2, 24, 256), (4, 24, 256), (2, 32, 256)]
ATTENTION += [(8, 32, 128), (8, 40, 128), (8, 64, 128), (2, 32, 128), (2, 64, 128), (8, 32, 64)]
ATTENTION += [(4, 12, 128), (2, 8, 128), (2, 10, 128), (2, 12, 128), (4, 20, 128)]
STEPS = [{"lengths": (1,)}, {"lengths": (1,) * 70}, {"lengths": (4, 2, 4), "slot_columns": 4}]
STEPS += [{"lengths": (4,) * 40, "slot_columns": 4}]


def shares(layers):
    """Shared heads that are too few for the ranks are copied. Heads must divide evenly."""
    found = {
        (max(shared // ranks, 1), heads // ranks // max(shared // ranks, 1), *rest)
        for shared, heads, *rest in layers
        for ranks in (2, 4, 8)
        if heads % ranks == 0
    }
    return pytest.mark.parametrize("share", sorted(found), ids=str)


@shares(DELTA)
def test_gdn_and_kda(share):
    fields = dict(zip(("key_heads", "group", "decay"), share, strict=True))
    for steps in STEPS:
        for kind in ("step", "deferred"):
            assert_correct(*draw(kind, DeltaCase(**steps, **fields), "cuda"))
    for lengths in ((2100,), (300, 17, 70)):
        prompts = DeltaCase(lengths, **fields)
        assert prefill_oracle.error(prompts.convolved_prefill("cuda")) <= 1
        check_normed(prompts.layer_prefill("cuda"))


@shares(MAMBA)
def test_mamba(share):
    fields = dict(zip(("groups", "group", "dim", "dstate"), share, strict=True))
    for steps in STEPS:
        for kind in ("update", "deferred"):
            assert_correct(*draw(kind, MambaCase(**steps, **fields), "cuda"))


@shares(ATTENTION)
@pytest.mark.usefixtures("needs_float8")
def test_attention(share):
    fields = dict(zip(("kv_heads", "group", "head_size"), share, strict=True))
    for batch in (((1, 5000),), ((4, 300),) * 40, ((1, 17), (4, 2100), (300, 900))):
        assert attention_oracle.error(AttentionCase(batch, **fields).draw("cuda")) <= 1
