"""paged_attention refuses bad arguments by name, and changes nothing."""

import pytest
import torch
from op_checks import assert_same_bytes, changed, misaligned, snapshot

from ebbtide import paged_attention
from ebbtide.checks.attention_cases import AttentionCase

pytestmark = pytest.mark.usefixtures("needs_float8")
CASE = AttentionCase(((1, 40), (3, 9)))


def given(**values):
    return lambda a: values


def filled(name, *shape, dtype=torch.float32):
    return lambda a: {name: torch.ones(shape, dtype=dtype, device=a["q"].device)}


BAD = [
    (changed("q", lambda q: q[0]), "q must have shape"),
    (changed("q", torch.Tensor.float), "q must be bfloat16, float16 or float8_e4m3fn"),
    (changed("q", lambda q: q[..., :96]), "q's head size must be 64, 128 or 256, got 96"),
    (changed("q", misaligned), "q must have its address and strides aligned"),
    (changed("q", lambda q: q.mT.contiguous().mT), "q must be contiguous in its last"),
    (lambda a: {"q": a["q"][:, :7], "out": None}, "q's 7 heads must be a multiple of k_cache's 2"),
    (changed("out", torch.Tensor.float), "out must be bfloat16 or float16"),
    (changed("out", lambda out: out[1:]), "out must have shape"),
    (changed("out", lambda out: out[:1].expand_as(out)), "out is written to"),
    (lambda a: {"out": a["q"]}, "out can't be q"),
    (filled("lse", 8, 4), "lse must have shape"),
    (filled("lse", 4, 8, dtype=torch.half), "lse must be float32"),
    (changed("k_cache", lambda k: k.view(torch.uint8)), "k_cache must be float8_e4m3fn"),
    (changed("k_cache", lambda k: k[..., :64]), "k_cache must have shape"),
    (changed("k_cache", lambda k: k[:0]), "k_cache can't be empty"),
    (changed("v_cache", lambda v: v[1:]), "v_cache must have shape"),
    (changed("v_cache", misaligned), "v_cache must have its address and strides aligned"),
    (changed("block_table", torch.Tensor.long), "block_table must be int32"),
    (changed("block_table", lambda table: table[:1]), "block_table must have shape"),
    (changed("seq_lens", torch.Tensor.long), "seq_lens must be int32"),
    (given(cu_seqlens=None), r"seq_lens must have shape \[4\]"),
    (changed("cu_seqlens", lambda bounds: bounds[1:]), "cu_seqlens must have shape"),
    (given(max_query_len=-1), "max_query_len can't be negative"),
    (given(max_seq_len=-1), "max_seq_len can't be negative"),
    (given(scale=float("nan")), "scale must be finite"),
    (filled("k_scale", 8), "k_scale must have shape"),
    (filled("v_scale", 2, dtype=torch.half), "v_scale must be float32"),
    (given(window=0), "window must be positive"),
    (given(softcap=0.0), "softcap must be positive"),
    (filled("sinks", 2), "sinks must have shape"),
]


@pytest.mark.parametrize(("spoil", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_arguments(spoil, message, device):
    arguments = CASE.draw(device)
    before = snapshot(arguments)
    with pytest.raises(RuntimeError, match=message):
        paged_attention(**arguments | spoil(arguments))
    assert_same_bytes(arguments, before)


@pytest.mark.gpu
def test_a_tensor_on_another_device():
    with pytest.raises(RuntimeError, match="k_scale must be on the same device as q"):
        paged_attention(**CASE.draw("cuda"), k_scale=torch.ones(()))


def test_an_empty_batch(device):
    a = CASE.draw(device)
    given = (a["q"][:0], a["k_cache"], a["v_cache"], a["block_table"][:0], a["seq_lens"][:0])
    assert paged_attention(*given).shape == (0, 8, 128)


def test_opcheck(device):
    a = AttentionCase(CASE.sequences, poisoned=False).draw(device)
    tensors = [a[name].clone() for name in ("q", "k_cache", "v_cache", "block_table", "seq_lens")]
    written = torch.zeros_like(a["q"]), torch.zeros_like(a["q"][..., 0], dtype=torch.float32)
    options = (3, 0.1, None, None, None, True, 20, 5.0, None, True)
    arguments = (*written, *tensors, a["cu_seqlens"], *options)
    # The check of the schema can't compare e4m3 tensors.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    results = torch.library.opcheck(torch.ops.ebbtide.paged_attention, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}
