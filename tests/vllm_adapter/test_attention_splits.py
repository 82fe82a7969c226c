"""The limit on FlashAttention-3's splits, with vLLM's own metadata."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from engine_configs import FLAG, make_config
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn
from vllm.v1.kv_cache_interface import AttentionSpec

from ebbtide.checks.oracle import relative_error
from ebbtide.engines.vllm import patches, versions
from ebbtide.engines.vllm.attention import splits
from ebbtide.ops.library import has_warpgroup_mma

TOKENS, PAGE, PAGES = 8192, 64, 512
QWEN_9B, NEMOTRON_4B, FALCON = (16, 4, 256), (40, 8, 128), (8, 2, 64)
FULL, MIXED = [(-1, -1)], [(-1, -1), (2047, 0)]  # the layers' sliding windows
# Batches, as (new tokens, all keys) for each request.
CHATS = [(383, 383)] * 21 + [(1, 400)] * 40
FOLLOW_UPS = [(32, 500)] * 255 + [(32, 32_000)]


@pytest.fixture
def build(monkeypatch):
    """Gives a batch's metadata as a worker with the flag builds it, or as stock does."""
    kind, device = flash_attn.FlashAttentionMetadataBuilder, "cuda"
    monkeypatch.setattr(kind, "build", getattr(kind.build, "__wrapped__", kind.build))
    (patch,) = (x for x in patches.table(versions.installed()) if x.hook is splits.wrap_build)
    patches._attach.__wrapped__(patch)
    if not torch.cuda.is_available():
        device, gpu = "cpu", SimpleNamespace(multi_processor_count=132)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        schedule = torch.ones(1, dtype=torch.int32)
        monkeypatch.setattr(kind, "_get_scheduler_metadata", lambda *_, **__: schedule)
    sizes = {"max_num_seqs": 256, "max_num_batched_tokens": TOKENS}
    configs = {True: make_config(**sizes, **FLAG), False: make_config(**sizes)}

    def run(requests, shape=QWEN_9B, selected=True, version=3, windows=FULL, **attributes):
        heads, kv_heads, head_size = shape
        monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: version)
        monkeypatch.setattr(flash_attn, "_get_sliding_window_configs", lambda _: set(windows))
        spec = AttentionSpec(PAGE, num_kv_heads=kv_heads, head_size=head_size, dtype=torch.bfloat16)
        builder = kind(spec, [], configs[selected], torch.device(device))
        vars(builder).update({"num_heads_q": heads, "use_full_cuda_graph": False} | attributes)
        tokens, keys = zip(*requests, strict=True)
        starts = torch.tensor([0, *itertools.accumulate(tokens)], dtype=torch.int32)
        pages = torch.arange(PAGES, dtype=torch.int32, device=device)
        common = CommonAttentionMetadata(
            query_start_loc=starts.to(device),
            query_start_loc_cpu=starts,
            seq_lens=pages.new_tensor(keys),
            num_reqs=len(requests),
            num_actual_tokens=sum(tokens),
            max_query_len=max(tokens),
            max_seq_len=max(keys),
            block_table_tensor=torch.stack([pages.roll(n) for n in range(len(requests))]),
            slot_mapping=pages.new_zeros(sum(tokens)),
        )
        builder.build(0, common)  # A builder learns of the windows in its first batch.
        return builder.build(0, common)

    return run


@pytest.mark.parametrize(
    ("requests", "limit"), [(CHATS, 2), (FOLLOW_UPS, 2), (FOLLOW_UPS[-64:], 8)]
)
@pytest.mark.parametrize("windows", [FULL, MIXED], ids=["full", "mixed"])
def test_many_short_queries_get_a_limit_and_no_schedule(requests, limit, windows, build):
    batch = build(requests, windows=windows)
    assert (batch.max_num_splits, batch.scheduler_metadata) == (limit, None)


@pytest.mark.parametrize(
    ("requests", "options"),
    [
        ([(1, 32_000)] * 256, {}),
        ([(600, 32_000)], {}),
        ([(4096, 4096), *FOLLOW_UPS[-128:]], {}),
        (FOLLOW_UPS, {"selected": False}),
        (FOLLOW_UPS, {"version": 4}),
    ],
    ids=["decode", "one prompt", "a long prompt", "stock", "FlashAttention-4"],
)
def test_other_batches_keep_the_kernels_choice(requests, options, build):
    batch = build(requests, **options)
    assert batch.max_num_splits == 0
    assert batch.scheduler_metadata is not None or options == {"version": 4}


def test_a_batch_in_a_cuda_graph_keeps_vllms_limit_and_schedule(build):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    graphs = {"use_full_cuda_graph": True, "max_cudagraph_size": 1024, "max_num_splits": 32}
    schedule = torch.zeros(4096, dtype=torch.int32, device=device)
    batch = build([(4, 32_000)] * 256, **graphs, scheduler_metadata=schedule)
    assert batch.max_num_splits == 32
    assert batch.scheduler_metadata.data_ptr() == schedule.data_ptr()


def attend(batch, q, cache, window):
    """FlashAttention-3's output, and the bytes that it allocated."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    q = q[: batch.num_actual_tokens]
    out = torch.full_like(q, torch.nan)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    flash_attn_varlen_func(
        *(q, *cache),
        out=out,
        cu_seqlens_q=batch.query_start_loc,
        max_seqlen_q=batch.max_query_len,
        seqused_k=batch.seq_lens,
        max_seqlen_k=batch.max_seq_len,
        block_table=batch.block_table,
        causal=True,
        window_size=window,
        scheduler_metadata=batch.scheduler_metadata,
        num_splits=batch.max_num_splits,
        fa_version=3,
    )
    return out, torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [QWEN_9B, NEMOTRON_4B, FALCON], ids=str)
@pytest.mark.parametrize("windows", [FULL, MIXED], ids=["full", "mixed"])
def test_the_workspace_is_bounded_and_the_output_is_stocks(shape, windows, build):
    if not has_warpgroup_mma(0):
        pytest.skip("FlashAttention-3 needs Hopper")
    heads, kv_heads, head_size = shape
    q = torch.randn(TOKENS, heads, head_size, device="cuda").bfloat16()
    cache = torch.randn(2, PAGES, PAGE, kv_heads, head_size, device="cuda").bfloat16()
    # Each split of a head has an output and a sum, and the result has a sum too.
    most_bytes = 4 * TOKENS * heads * (splits.FULL_BATCH_SPLITS * (head_size + 1) + 1) + 2**22
    stocks_most = 0
    for query, tokens in itertools.product((4, 32, 100, 250, 383, 550, 900, 2000), (2048, TOKENS)):
        requests = [(query, 32_000)] + [(query, query + 300)] * min(tokens // query - 1, 255)
        batches = [build(requests, shape, selected, windows=windows) for selected in (True, False)]
        for window in windows:
            (ours, our_bytes), (stocks, stocks_bytes) = (
                attend(batch, q, cache, window) for batch in batches
            )
            assert our_bytes <= most_bytes, (query, tokens, window)
            assert relative_error(ours, stocks.double()) < 2**-7, (query, tokens, window)
            stocks_most = max(stocks_most, stocks_bytes)
    assert stocks_most > 3 * most_bytes
