"""Verify, the Mamba-2 update and attention, called as SGLang calls them."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from launches import FLAG, start_scheduler
from sglang.kernels.ops.mamba.triton_ops import ssu_dispatch
from sglang.srt.layers.attention import hybrid_linear_attn_backend as hybrid
from sglang.srt.layers.attention.flashattention_backend import (
    FlashAttentionBackend,
    FlashAttentionMetadata,
)
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_mode import ForwardMode
from toy_runner import make_batch

from checkpoints import NEMOTRON
from ebbtide import recurrent_delta_rule, selective_state_update
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang.attention import choice as attention
from ebbtide.engines.sglang.layers import mamba
from ebbtide.engines.sglang.layers.delta_verify import EbbtideGDNKernel, EbbtideKDAKernel

FLOAT8 = torch.float8_e4m3fn


def test_sglang_replays_our_tuples_into_the_right_state():
    a = DeltaCase((4, 4), key_heads=1, key_dim=32, value_dim=32).recurrent("cpu")
    a["state"] = a["state"].contiguous()
    exact = oracle.expected(recurrent_delta_rule, a)
    terms = [torch.full((2, 4, 2, *size), torch.nan) for size in ((32,), (32,), ())]
    rows = torch.tensor([1, 0])
    out = EbbtideGDNKernel().target_verify(
        **{name: a[name][None] for name in "qkv"},
        **{name: a[name] for name in ("A_log", "dt_bias")},
        **{f"{name}_states_buffer": x for name, x in zip("ukg", terms, strict=True)},
        a=a["g"],
        b=a["beta"],
        ssm_states=a["state"],
        cache_indices=a["slots"],
        intermediate_states_buffer=None,
        intermediate_state_indices=rows,
        cache_steps=4,
    )
    pools = (x[None] for x in (a["state"], *terms))
    hybrid._reconstruct_ssm_from_tuples(*pools, a["slots"], rows, rows * 0 + 3, use_ptx=False)
    assert oracle.error_in_tolerances(out[0], exact["out"]) <= 1
    assert oracle.error_in_tolerances(a["state"], exact["state"]) <= 1


@pytest.mark.parametrize(
    ("kernel", "decay"),
    [(EbbtideGDNKernel, "head"), (EbbtideKDAKernel, "channel"), (EbbtideKDAKernel, "bounded")],
)
def test_snapshots_in_a_padded_batch(kernel, decay):
    a = DeltaCase((4,) * 3, group=1, decay=decay).recurrent("cpu")
    a["slots"][2] = -1
    exact, before = oracle.expected(recurrent_delta_rule, a), a["state"].clone()
    snapshots = torch.full((5, 6, *before.shape[1:]), torch.nan)
    out = kernel().target_verify(
        **{name: a[name][None] for name in "qkv"},
        **{name: a[name] for name in ("A_log", "lower_bound")},
        a=a["g"].flatten(1),
        b=a["beta"],
        dt_bias=a["dt_bias"].flatten(),
        ssm_states=a["state"],
        cache_indices=torch.cat([a["slots"], a["slots"]]),
        intermediate_states_buffer=snapshots,
        intermediate_state_indices=torch.tensor([4, 1, 0, 2]),
        cache_steps=4,
        retrieve_parent_token=None,
    )
    assert oracle.error_in_tolerances(out[0], exact["out"]) <= 1
    assert oracle.error_in_tolerances(snapshots[[4, 1], 3], exact["state"][a["slots"][:2]]) <= 1
    assert snapshots[[0, 2, 3]].isnan().all()
    assert torch.equal(a["state"][1:], before[1:])


def test_a_mamba_verify_of_no_request():
    a = MambaCase((4,), dim=16, dstate=16).update("cpu")
    del a["cu_seqlens"], a["pad_slot_id"]
    a |= {name: a[name][:0] for name in ("x", "dt", "B", "C", "out", "state_batch_indices")}
    snapshots, before = torch.full((3, 4, *a["state"].shape[1:]), torch.nan), a["state"].clone()
    mamba.update(**a, disable_state_update=True, intermediate_states_buffer=snapshots)
    assert snapshots.isnan().all()
    assert torch.equal(a["state"][1:], before[1:])


def test_a_kda_tree_goes_to_sglang():
    with mock.patch.object(EbbtideKDAKernel.__base__, "target_verify") as stock:
        assert EbbtideKDAKernel().target_verify(retrieve_parent_token=1) is stock.return_value


@pytest.mark.parametrize(
    ("lengths", "options", "ours"),
    [
        ((4,), FLAG, True),
        ((1,) * mamba.LEAST_DECODES, FLAG, True),
        ((1,) * (mamba.LEAST_DECODES - 1), FLAG, False),
        ((4,), [], False),
        ((4,), [*FLAG, "--enable-deterministic-inference"], False),
    ],
)
def test_mamba_updates(lengths, options, ours):
    ssu_dispatch.initialize_mamba_selective_state_update_backend(
        start_scheduler(*options, model=NEMOTRON)
    )
    stock = ssu_dispatch._mamba_ssu_backend._kernel = mock.Mock()
    a = MambaCase(lengths, dim=16, dstate=16).update("cpu")
    exact, slots = oracle.expected(selective_state_update, a), a["state_batch_indices"]
    del a["cu_seqlens"], a["pad_slot_id"]
    if verify := a["x"].ndim == 4:
        snapshots = torch.full((3, 4, *a["state"].shape[1:]), torch.nan)
        a |= {"disable_state_update": True, "cache_steps": 4}
        a |= {
            "intermediate_states_buffer": snapshots,
            "intermediate_state_indices": torch.arange(3),
        }
    ssu_dispatch.selective_state_update(**a)
    assert stock.called != ours
    if ours:
        states = snapshots[:1, 3] if verify else a["state"][slots]
        assert oracle.error_in_tolerances(a["out"], exact["out"]) <= 1
        assert oracle.error_in_tolerances(states, exact["state"][slots]) <= 1


class Attention:
    """SGLang's FlashAttention backend over one request's 40 keys, with a mock for its kernel."""

    KEYS, HEADS, SIZE = 40, 8, 128

    def __init__(self, page_size, cache_dtype=FLOAT8, **layer_options):
        self.layer = RadixAttention(self.HEADS, self.SIZE, 0.1, 2, layer_id=0, **layer_options)
        self.layer.k_scale, self.layer.v_scale = torch.tensor(0.5), torch.tensor(2.0)
        self.pools = torch.randn(2, 64, 2, self.SIZE).to(cache_dtype)
        pages = torch.randperm(64 // page_size).int()
        self.table, self.slots = pages[None], torch.arange(64).view(-1, page_size)[pages].flatten()

        runner = mock.MagicMock(device="cpu", page_size=page_size, sliding_window_size=None)
        runner.kv_cache_dtype, runner.kv_cache_dtype_str = cache_dtype, "fp8_e4m3"
        runner.attention_chunk_size, runner.prefill_aware_swa = None, False
        runner.req_to_token_pool.row_width = 64
        runner.model_config = SimpleNamespace(
            is_encoder_decoder=False,
            is_local_attention_model=False,
            attention_arch=None,
            head_dim=self.SIZE,
            hf_text_config=SimpleNamespace(num_attention_heads=self.HEADS),
            get_num_kv_heads=lambda ranks: 2,
        )
        router = runner.token_to_kv_pool.layer_router
        router.routes_to.return_value = False
        router.read().kv.return_value = self.pools
        self.backend = FlashAttentionBackend(runner)
        self.stock = mock.Mock(side_effect=lambda q, **call: q.bfloat16())
        self.backend._fa_kernels = {3: (None, self.stock)}

    def __call__(self, tokens):
        self.backend.forward_metadata = FlashAttentionMetadata(
            cache_seqlens_int32=torch.tensor([self.KEYS], dtype=torch.int32),
            cu_seqlens_q=torch.tensor([0, tokens], dtype=torch.int32),
            max_seq_len_q=tokens,
            max_seq_len_k=self.KEYS,
            page_table=self.table,
        )
        mode = ForwardMode.DECODE if tokens == 1 else ForwardMode.EXTEND
        forward = self.backend.forward_decode if tokens == 1 else self.backend.forward_extend
        q = torch.randn(tokens, self.HEADS * self.SIZE).bfloat16()
        return q, forward(q, None, None, self.layer, make_batch(mode, [1], [tokens]))

    def idle(self, mode, tokens):
        """A data-parallel rank with no request, whose tokens only pad."""
        batch = make_batch(mode, [], [])
        self.backend.forward_metadata = FlashAttentionMetadata(
            cache_seqlens_int32=batch.seq_lens,
            cu_seqlens_q=torch.zeros(1, dtype=torch.int32),
            max_seq_len_q=1 if mode.is_decode() else 4,
            max_seq_len_k=self.KEYS,
            page_table=self.table[:0],
        )
        forward = self.backend.forward_decode if mode.is_decode() else self.backend.forward_extend
        q = torch.randn(tokens, self.HEADS * self.SIZE).bfloat16()
        return q, forward(q, None, None, self.layer, batch)

    def exact(self, q, reach):
        k, v = self.pools.float()[:, self.slots[: self.KEYS]].repeat_interleave(4, 2)
        logits = torch.einsum("thd,shd->hts", q.float().view(len(q), -1, self.SIZE), k) * 0.05
        behind = torch.arange(self.KEYS - len(q), self.KEYS)[:, None] - torch.arange(self.KEYS)
        weights = logits.masked_fill((behind < 0) | (behind > reach), -torch.inf).softmax(2)
        return torch.einsum("hts,shd->thd", weights, 2 * v).flatten(1)


@pytest.fixture
def selected(monkeypatch):
    module = "sglang.srt.layers.attention.flashattention_backend"
    monkeypatch.setattr(f"{module}.get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(attention, "gpu_limit", lambda: None)
    start_scheduler(*FLAG)


@pytest.mark.parametrize("reach", [-1, 9])
@pytest.mark.parametrize(("page_size", "tokens"), [(1, 1), (1, 4), (16, 1), (16, 30)])
def test_attention(page_size, tokens, reach, selected):
    run = Attention(page_size, sliding_window_size=reach)
    q, out = run(tokens)
    assert not run.stock.called
    assert oracle.relative_error(out, run.exact(q, reach % 100).double()) < 0.005


@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("mode", ["DECODE", "EXTEND", "TARGET_VERIFY", "DRAFT_EXTEND_V2"])
def test_attention_on_an_idle_rank(mode, page_size, tokens, selected):
    run = Attention(page_size)
    q, out = run.idle(ForwardMode[mode], tokens)
    assert not run.stock.called
    assert torch.equal(out, torch.zeros_like(q))


def test_prefills_on_small_pages_get_sglangs_quantised_queries(selected):
    run = Attention(1)
    run(1), run(30)
    assert run.stock.call_count == 1
    assert run.stock.call_args.kwargs["q"].dtype == FLOAT8
    assert "prefill" in attention.describe(run.backend, run.layer, Settings())[1]


def test_the_layers_of_one_pass_share_a_plan(selected):
    run = Attention(16)
    first, second = (FlashAttentionMetadata(max_seq_len_q=30) for _ in range(2))
    plans = []
    for batch, layer_id in [(first, 3), (first, 7), (first, 3), (first, 7), (second, 8)]:
        run.backend.forward_metadata, run.layer.layer_id = batch, layer_id
        run.backend._choose(None, None, None, run.layer, None)
        plans.append(run.backend._plan)
    assert [plans.index(plan) for plan in plans] == [0, 0, 2, 2, 4]


def test_with_large_pages_every_batch_is_ours(selected):
    run = Attention(16)
    run(1), run(12), run(30)
    assert not run.stock.called
    assert attention.describe(run.backend, run.layer, Settings()) == (None, "")


def test_a_wide_cache_stays_with_sglang(selected):
    run = Attention(1, cache_dtype=torch.bfloat16)
    assert type(run.backend) is FlashAttentionBackend
    assert "--kv-cache-dtype" in attention.describe(run.backend, run.layer, Settings())[0]
