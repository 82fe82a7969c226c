"""paged_attention against float64."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from op_checks import assert_same_bytes, ints, restore, snapshot

from ebbtide import paged_attention
from ebbtide.checks import attention_oracle as oracle
from ebbtide.checks.attention_cases import FLOAT8, FLOAT8_NAN, AttentionCase
from ebbtide.ops.attention import HEAD_SIZES

pytestmark = pytest.mark.usefixtures("needs_float8")

# Decodes, verifies, prefills from nothing and onto a context, and an empty sequence.
MIXED = AttentionCase(
    ((1, 1), (1, 17), (4, 700), (130, 130), (0, 40), (16, 300), (17, 1500), (1, 2100), (200, 461))
)
# At 4 query heads to a KV head, these have at most 64 rows, which the op takes in two e4m3 parts.
WIDE_VERIFIES = AttentionCase(((16, 16), (13, 700), (0, 40), (1, 17), (16, 2100), (9, 300)))
# More such units than CTAs, so that they are queued.
QUEUED_VERIFIES = AttentionCase((*WIDE_VERIFIES.sequences, *[(16, 90), (5, 260)] * 32, (16, 5000)))
# The prefill kernel's products keep 14 bits, and the decode kernel's probabilities 11.
LSE_ERROR = 2**-10
# Each head size has kernels of its own, while the CPU's reference is the same code for all.
each_kernel = pytest.mark.parametrize(
    ("device", "head_size"),
    [("cpu", 64), *(pytest.param("cuda", size, marks=pytest.mark.gpu) for size in HEAD_SIZES)],
)
each_batch = pytest.mark.parametrize("batch", [MIXED, WIDE_VERIFIES], ids=["mixed", "wide"])


def check(arguments):
    arguments = arguments | {"lse": torch.full_like(arguments["out"][..., 0], torch.nan).float()}
    exact, lse = oracle.expected(arguments)
    inputs = snapshot({name: x for name, x in arguments.items() if name not in ("out", "lse")})
    assert paged_attention(**arguments) is arguments["out"]
    assert oracle.error_in_tolerances(arguments, exact) <= 1
    torch.testing.assert_close(
        arguments["lse"].double(), lse, atol=4 * LSE_ERROR, rtol=LSE_ERROR, equal_nan=True
    )
    assert_same_bytes(arguments, inputs)


def test_the_reference_is_pytorchs_attention():
    a = AttentionCase(((5, 40),), poisoned=False).draw("cpu")
    k, v = (
        a[name].double()[a["block_table"][0]].flatten(0, 1)[:40] for name in ("k_cache", "v_cache")
    )
    mask = torch.ones(5, 40, dtype=torch.bool).tril(35).triu(35 - 8)
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (a["q"].double(), k, v)), mask, enable_gqa=True
    )
    torch.testing.assert_close(oracle.expected(a | {"window": 9})[0], theirs.transpose(0, 1))


def test_the_reference_caps_logits_and_counts_sinks():
    a = AttentionCase(((1, 1),), kv_heads=1, group=1, head_size=64).draw("cpu")
    a["q"].fill_(1), a["k_cache"].fill_(0.5), a["v_cache"].fill_(3)
    out, lse = oracle.expected(a | {"softcap": 2.0, "sinks": torch.ones(1)})
    weight = (2 * torch.tensor(4.0 / 2).double().tanh()).exp()
    torch.testing.assert_close(lse[0, 0], (weight + torch.e).log())
    torch.testing.assert_close(out[0, 0, 0], 3 * weight / (weight + torch.e))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FLOAT8], ids=str)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.gpu_smoke
@each_batch
def test_head_sizes_and_queries(batch, head_size, dtype, device):
    check(replace(batch, head_size=head_size, query_dtype=dtype).draw(device))


@each_kernel
@pytest.mark.parametrize("group", [1, 3, 5, 6, 7, 12, 16, 32, 64, 128, 130])
def test_head_groups(group, head_size, device):
    case = AttentionCase(
        ((1, 600), (3, 70), (16, 200), (21, 150)), group=group, head_size=head_size
    )
    check(case.draw(device))
    if device == "cuda":  # with these pages, the decode kernel takes every sequence
        check(replace(case, page_size=8).draw(device))


@pytest.mark.parametrize("layout", ["token-major", "head-major", "separate"])
@pytest.mark.parametrize("page_size", [1, 5, 16, 32, 64, 128, 528, 1088])
def test_pages(page_size, layout, device):
    head_size = HEAD_SIZES[page_size // 16 % 3] if device == "cuda" else 64
    check(replace(MIXED, page_size=page_size, layout=layout, head_size=head_size).draw(device))


@each_kernel
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("window", "page_size"), [(None, 16), (1, 64), (100, 1), (129, 16), (600, 256)]
)
@each_batch
def test_each_row_sees_exactly_its_keys(batch, window, page_size, causal, head_size, device):
    """Equal weights and small whole values leave nothing to round but the output."""
    case = replace(batch, head_size=head_size, page_size=page_size)
    case = replace(case, group=3) if batch is MIXED else case
    a = replace(case, query_dtype=torch.float16).draw(device)
    a |= {"causal": causal, "window": window, "lse": torch.empty_like(a["q"][..., 0]).float()}
    a["q"].zero_()
    a["v_cache"].copy_(a["v_cache"].float().round())
    exact, lse = oracle.expected(a)
    paged_attention(**a)
    torch.testing.assert_close(a["lse"].double(), lse, atol=1e-5, rtol=0)
    torch.testing.assert_close(a["out"].double(), exact, atol=1e-6, rtol=2**-11)


@each_kernel
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"window": 200},
        {"window": 200, "causal": False},
        {"softcap": 1.5},
        {"softcap": 50.0},
        {"softcap": 1e9},
        {"scale": -0.07},
        {"scale": 0.0},
        {"split_keys": False},
        {"max_query_len": 1},
        {"max_query_len": 5000},
        {"max_seq_len": 1},
    ],
    ids=str,
)
@each_batch
def test_options(batch, options, head_size, device):
    check(replace(batch, head_size=head_size).draw(device) | options)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": False}, {"window": 200}, {"softcap": 1.5}, {"max_query_len": 13}],
    ids=str,
)
def test_more_wide_verifies_than_ctas(options, head_size):
    check(replace(QUEUED_VERIFIES, head_size=head_size).draw("cuda") | options)


@pytest.mark.parametrize("split_keys", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_batch
def test_sinks(batch, dtype, split_keys, device):
    sinks = torch.tensor([-torch.inf, -3, 0, 2, 5, 8, 20, 1], dtype=dtype, device=device)
    check(batch.draw(device) | {"sinks": sinks, "split_keys": split_keys})


@pytest.mark.parametrize("shape", [(), (1,), (2,)], ids=str)
def test_scales(shape, device):
    values = torch.tensor([[0.3, 1.7], [2.1, 0.4], [0.05, 9.0]], device=device)
    scales = [row[: max(shape, default=1)].reshape(shape) for row in values]
    check(MIXED.draw(device) | dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True)))


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
@each_batch
def test_queries_outside_fp16s_range(batch, factor, device):
    a = batch.draw(device)
    check(a | {"q": a["q"] * factor, "scale": 0.1 / factor})


@pytest.mark.parametrize("largest", [224.0, 240.0, 256.0, 448.0])
@each_batch
def test_queries_that_fill_e4m3(batch, largest, device):
    a = batch.draw(device)
    a["q"][..., 0] = largest
    a["k_cache"][..., 0] = (a["k_cache"][..., 0].float() / 32).to(FLOAT8)
    check(a)


@pytest.mark.parametrize("tokens", [4, 16])
def test_a_step_keeps_every_bit_of_its_queries(tokens, device):
    a = AttentionCase(((1, 900), (tokens, 300))).draw(device)
    a["q"].normal_(std=3, generator=torch.Generator(device).manual_seed(0))
    check(a)


def test_one_token_each_needs_no_bounds(device):
    a = AttentionCase(((1, 300), (1, 5), (1, 64))).draw(device)
    check(a | {"cu_seqlens": None})
    given = [a[name] for name in ("q", "k_cache", "v_cache", "block_table", "seq_lens")]
    assert torch.equal(paged_attention(*given), a["out"])


def test_views_are_used_as_they_are(device):
    a = MIXED.draw(device)
    for name in ("q", "out"):
        a[name] = torch.cat([a[name]] * 3, dim=1)[:, 8:16]
    for name in ("block_table", "seq_lens", "cu_seqlens"):
        a[name] = torch.stack([a[name]] * 2, dim=-1)[..., 1]
    check(a)
    assert a["out"]._base[:, :8].isnan().all()
    assert a["out"]._base[:, 16:].isnan().all()


def test_rows_that_see_no_key_are_zero_and_padding_is_left(device):
    a = AttentionCase(((1, 0), (4, 2), (40, 0), (150, 10), (3, 9))).draw(device)
    a["cu_seqlens"][-1] -= 3
    check(a)
    assert not a["out"][:3].any()
    assert a["out"][-3:].isnan().all()


def test_lengths_and_pages_out_of_range(device):
    a = replace(MIXED, poisoned=False).draw(device)
    a["block_table"][:, 1], a["block_table"][:, 3] = -1, 2**31 - 1
    a["seq_lens"][0], a["seq_lens"][2], a["seq_lens"][6] = -5, 2**31 - 1, 2**30
    a["cu_seqlens"][0], a["cu_seqlens"][-1] = -7, 2**31 - 1
    check(a)


@pytest.mark.parametrize("tokens", [1, 4, 150])
def test_keys_behind_the_window_may_be_freed(tokens, device):
    a = AttentionCase(((tokens, 1000),)).draw(device) | {"window": 203}
    first = 1000 - tokens - 202
    for cache in (a["k_cache"], a["v_cache"]):
        cache.view(torch.uint8)[a["block_table"][0, first // 16], : first % 16] = FLOAT8_NAN
    a["block_table"][0, : first // 16] = 0
    check(a)
    assert a["out"].isfinite().all()


@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("tokens", [16, 40])
def test_logits_that_climb_or_fall_by_hundreds(tokens, direction, head_size, device):
    case = AttentionCase(((2, 1024), (tokens, 1024)), head_size=head_size, page_size=1024)
    a = case.draw(device) | {"scale": 1.0, "split_keys": tokens == 16, "max_seq_len": 1}
    a["q"].zero_()[..., 0] = direction
    steps = torch.arange(1024, device=device) // 128 * 32.0
    a["k_cache"][..., 0] = steps[:, None].to(FLOAT8)
    check(a)


@pytest.mark.slow
@each_kernel
@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize("peak", [None, 0, 70_000, 131_000])
def test_long_sums_keep_their_bits(peak, tokens, head_size, device):
    case = AttentionCase(((tokens, 131_072),), kv_heads=1, group=1, head_size=head_size)
    a = case.draw(device) | {"scale": 1.0, "split_keys": False}
    a["q"].zero_(), a["k_cache"].zero_(), a["v_cache"].fill_(1)
    if peak is not None:
        place = a["block_table"][0, peak // 16], peak % 16
        a["q"][..., 0] = 1
        a["k_cache"][place].fill_(10), a["v_cache"][place].fill_(-2)
    exact, _ = oracle.expected(a)
    rounding = 0 if peak is None else 2**-8
    torch.testing.assert_close(paged_attention(**a).double(), exact, atol=1e-9, rtol=rounding)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize(
    "sequences",
    [
        ((1, 40_000), *[(1, 50)] * 30),
        ((4, 33_000),),
        ((64, 20_000),),
        ((3000, 3000), (1, 9000), (700, 12_000)),
        ((40, 5000),) * 9,
        ((1, 700),) * 128,
        ((8, 3000), (8, 40), (8, 9000)) * 5,
        tuple((16, 50 + 211 * index) for index in range(70)),
        ((2400, 9000),),
        ((50, 1000),),
        ((33, 9000), (33, 40)),
        tuple((1 + index % 4, 1 + 5 * index % 250) for index in range(300)),
        tuple((1, 1 + 97 * index % 700) for index in range(400)),
        ((1, 3000), (1, 1), (2, 2500), (0, 0), (1, 300)),
        ((10, 3000), (10, 2900), (10, 100)),
        tuple((9, 9 + 389 * index % 1500) for index in range(500)),
    ],
    ids=[
        *("one long", "verify", "follow-up", "prompts", "follow-ups", "equal"),
        *(
            "48 rows",
            "96 rows",
            "a partial wave",
            "a short follow-up",
            "unequal follow-ups",
            "short",
            "short and less so",
            "few",
            "60 rows",
            "many of 54 rows",
        ),
    ],
)
@pytest.mark.gpu_smoke
def test_long_contexts(sequences, head_size):
    check(AttentionCase(sequences, head_size=head_size, group=6, page_size=64).draw("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("copies", [1, 40])
def test_wide_sequences_with_more_tokens_than_promised(copies, head_size):
    case = AttentionCase(((16, 900), (45, 2000), (3, 70)) * copies, group=6, head_size=head_size)
    check(case.draw("cuda") | {"max_query_len": 10})


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_a_thousand_ragged_sequences_give_the_same_bytes_each_time(head_size, page_size):
    rng = random.Random(head_size)
    tokens = rng.choices([0, 1, 1, 1, 4, 16, 17, 90], k=1000)
    sequences = tuple((count, count + rng.randrange(400)) for count in tokens)
    case = AttentionCase(sequences, head_size=head_size, page_size=page_size, kv_heads=8, group=2)
    a = case.draw("cuda")
    check(a)
    for _ in range(5):
        assert torch.equal(paged_attention(**a | {"out": None}), a["out"])


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("tokens", [1, 2, 4, 6, 8, 12])
def test_a_stage_is_not_refilled_while_it_is_read(tokens, head_size):
    """Such a race spoils about one tile in millions, so this reads ten million."""
    case = AttentionCase(((tokens, 8192),) * 64, kv_heads=4, group=8, head_size=head_size)
    a = replace(case, page_size=64, poisoned=False).draw("cuda")
    first = paged_attention(**a).clone()
    assert not torch.stack([(paged_attention(**a) != first).any() for _ in range(500)]).any()


@pytest.mark.gpu
def test_without_splitting_a_result_does_not_depend_on_the_batch():
    a = MIXED.draw("cuda") | {"split_keys": False}
    together = paged_attention(**a)
    for index, (start, end) in enumerate(itertools.pairwise(a["cu_seqlens"].tolist())):
        alone = {name: a[name][index : index + 1] for name in ("block_table", "seq_lens")}
        alone |= {"q": a["q"][start:end], "cu_seqlens": ints([0, end - start], "cuda")}
        alone |= {"out": None, "max_query_len": None}
        assert torch.equal(paged_attention(**a | alone), together[start:end])


@pytest.mark.gpu
def test_overlapping_sequences_write_nothing_but_results():
    a = AttentionCase(((300, 3000),)).draw("cuda")
    exact, _ = oracle.expected(a)
    a["block_table"], a["seq_lens"] = a["block_table"].expand(99, -1), a["seq_lens"].expand(99)
    a["cu_seqlens"] = ints([0, 300] * 50, "cuda")
    paged_attention(**a)
    assert a["out"].isnan().all() or oracle.error_in_tolerances(a, exact) <= 1


@pytest.mark.gpu
def test_pages_further_apart_than_32_bits():
    a = AttentionCase(((1, 16), (20, 30))).draw("cuda")
    near = paged_attention(**a).clone()
    pool = torch.empty((4, 2**31), dtype=FLOAT8, device="cuda")
    far = pool[:, : 16 * 2 * 256].view(4, 16, 2, 256).chunk(2, -1)
    for name, cache in zip(("k_cache", "v_cache"), far, strict=True):
        a[name] = cache.copy_(a[name])
    assert torch.equal(paged_attention(**a), near)


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [4, 16, 40, 200])
def test_graph_replay_follows_changed_lengths(longest):
    a = AttentionCase(((longest, 9000),) * 3, poisoned=False).draw("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        paged_attention(**a)
    unwritten = snapshot({"out": a["out"]})
    for tokens, keys in [((1, 1, 1), (9000, 3, 70)), ((longest, 0, 2), (5000, 0, 8999))] * 2:
        a["cu_seqlens"].copy_(ints([0, *itertools.accumulate(tokens)], "cuda"))
        a["seq_lens"].copy_(ints(keys, "cuda"))
        restore(a, unwritten)
        graph.replay()
        assert oracle.error_in_tolerances(a, oracle.expected(a)[0]) <= 1


@pytest.mark.gpu
def test_a_graph_is_not_planned_for_the_lengths_that_it_is_captured_with():
    a = AttentionCase(((1, 9000),)).draw("cuda")
    split = paged_attention(**a).clone()
    assert not torch.equal(paged_attention(**a, max_seq_len=1), split)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        paged_attention(**a, max_seq_len=1)
    graph.replay()
    assert torch.equal(a["out"], split)


@pytest.mark.gpu
def test_runs_on_the_current_stream_after_what_precedes_it():
    a = MIXED.draw("cuda")
    expected, late = paged_attention(**a).clone(), a["seq_lens"].clone()
    a["seq_lens"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        torch.add(late, 0, out=a["seq_lens"])
        assert torch.equal(paged_attention(**a), expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_compile_with_fullgraph(dynamic, device):
    a = AttentionCase(((1, 30), (20, 50)), layout="separate").draw(device) | {"out": None}
    torch.compiler.reset()
    layer = torch.compile(lambda a: paged_attention(**a) * 2, fullgraph=True, dynamic=dynamic)
    assert torch.equal(layer(a), paged_attention(**a) * 2)
