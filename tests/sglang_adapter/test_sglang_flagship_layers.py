"""The layers of GLM-5.3-Flash, Kimi-K3, Ling and Qwen4-Exp on our backends."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import test_sglang_layers
import torch
import torch.nn.functional as F
from flagship_layers import OTHERS, RELEASED, USUAL, glm, kimi_k3, ling, qwen4_exp
from launches import MTP, resolve
from sglang.kernels.ops import gemm
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.attention.hybrid_linear_attn_backend import NGRAM_PART, SHORT_CONV_PART
from sglang.srt.mem_cache.ple_state_pool import NGramPool, ShortConvPool
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_exec
from test_sglang_layers import LOG_ROUNDING, assert_close, parts_of, table
from toy_runner import DRAFTS, HIDDEN, ROWS, SLOTS, Runner, make_layer

from ebbtide import prefill_delta_rule
from ebbtide.doctor.sglang_ranks import become_first_rank_of
from ebbtide.engines.sglang.layers import delta

build = test_sglang_layers.build
EAGER = "--disable-prefill-cuda-graph"


def each_of(kinds):
    return pytest.mark.parametrize("kind", kinds.values(), ids=kinds)


@pytest.fixture
def build_one_of_8_ranks(build, monkeypatch):
    def start(*options):
        become_first_rank_of(0, resolve(*options, "--tp-size=8"))

    monkeypatch.setattr(parallel_state, "in_the_same_node_as", None)  # which `start` replaces
    monkeypatch.setattr(gemm, "kimi_k3_tiny_gemm", F.linear)  # at these shapes, a CUDA kernel
    return partial(build, start=start)


def with_gates_that_matter(runner):
    """Under a lower bound, only a negative bias gives a long memory."""
    if runner.is_kda:
        runner.layer.A_log.uniform_(-1, 0.5)
        runner.layer.dt_bias.uniform_(-7, -1)
    return runner


def check_prompt_and_steps(runner):
    """A prompt in two chunks, a decode and two verifies, each beside a padding request."""
    text, padding = torch.randn(16, HIDDEN), torch.zeros(DRAFTS, HIDDEN)
    exact = with_gates_that_matter(runner).exact(text)
    assert_close(*runner.prompts([text[:6]], [2], [0]), exact[:6])
    assert_close(*runner.prompts([text[6:9]], [2], [6]), exact[6:9])
    assert_close(runner.decode(torch.cat([text[9:10], padding[:1]]), [2, -1])[:1], exact[9:10])
    drafts = torch.cat([text[10:12], torch.randn(2, HIDDEN), padding])
    assert_close(runner.verify(drafts, [2, -1], [2])[:2], exact[10:12], LOG_ROUNDING)
    assert_close(runner.verify(text[12:], [2], [4]), exact[12:], LOG_ROUNDING)
    assert set(table(runner).values()) == {"ebbtide"}


@each_of(USUAL | OTHERS)
def test_each_form_of_the_projections(kind, build):
    check_prompt_and_steps(build(kind, *MTP, EAGER))


@pytest.mark.parametrize(("kind", "heads"), RELEASED.values(), ids=RELEASED)
def test_the_released_shapes_on_8_ranks(kind, heads, build_one_of_8_ranks):
    runner = build_one_of_8_ranks(kind, *MTP, EAGER)
    assert runner.cache.temporal.shape[1:] == (heads, 128, 128)
    check_prompt_and_steps(runner)


@pytest.mark.parametrize("kind", [glm, kimi_k3, ling])
def test_sglangs_own_kernels_decode_the_same(kind, build, monkeypatch):
    """They run on Triton's interpreter, from the state that our prefill left."""
    monkeypatch.setenv("EBBTIDE_SETTINGS", json.dumps({"deferred_state": False}))
    runner = with_gates_that_matter(build(partial(kind, heads=1), EAGER))
    text = torch.randn(6, HIDDEN)
    runner.prompts([text[:5]] * 2, [2, 3], [0, 0])
    ours = runner.decode(text[5:], [2])
    runner.backend.takes_step = lambda batch: False
    assert_close(ours, runner.decode(text[5:], [3]))
    for pool in (runner.cache.conv[0], runner.cache.temporal):
        assert_close(pool[2], pool[3])


@pytest.mark.parametrize("why", ["small", "relabelled"])
def test_a_decode_that_is_left_to_sglang_continues_from_the_log(why, build):
    runner = with_gates_that_matter(build(partial(kimi_k3, heads=1), EAGER))
    text = torch.randn(9, HIDDEN)
    exact = runner.exact(text)
    runner.prompts([text[:3]], [2], [0])
    for t, is_left in enumerate([False, False, True, False, True, True], 3):
        runner.backend.least_decodes = 2 * (is_left and why == "small")
        out = runner.decode(text[t : t + 1], [2], as_extend=is_left and why == "relabelled")
        assert_close(out, exact[t : t + 1], LOG_ROUNDING)


@pytest.mark.parametrize("kind", [glm, kimi_k3, ling])
def test_a_verify_without_the_log(kind, build, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", json.dumps({"deferred_state": False}))
    runner = with_gates_that_matter(build(partial(kind, heads=1), *MTP, EAGER))
    text = torch.randn(7, HIDDEN)
    exact = runner.exact(text)
    runner.prompts([text[:3]], [2], [0])
    assert_close(runner.verify(text[3:], [2], [2]), exact[3:])
    assert_close(runner.decode(text[5:6], [2]), exact[5:6])


@each_of(USUAL)
def test_the_radix_cache_gets_its_states(kind, build):
    runner, text = with_gates_that_matter(build(kind, *MTP, EAGER)), torch.randn(72, HIDDEN)
    exact = runner.exact(text)
    runner.prompts([text[:67]], [1], [0], tracks=[(67, 4)])
    assert_close(*runner.prompts([text[64:67]], [4], [64]), exact[64:67])
    runner.verify(text[67:71], [4], [4], tracks=[(1, 5)])
    assert_close(*runner.prompts([text[69:]], [5], [69]), exact[69:], LOG_ROUNDING)


@each_of(USUAL)
def test_an_idle_rank_verifies_nothing(kind, build):
    runner = build(kind, *MTP)
    for tokens in (0, 2):
        out = runner.verify(torch.randn(tokens, HIDDEN), [], [])
        assert torch.equal(out, torch.zeros(tokens, HIDDEN))
    assert runner.cache.temporal.isnan().all()


@pytest.mark.parametrize("name", ["glm", "kimi_k3", "ling"])
def test_the_chunked_prefill_takes_the_projections(name, build_one_of_8_ranks, monkeypatch):
    """Left to choose, the op would go token by token on rows that aren't aligned."""
    monkeypatch.setattr(
        delta, "prefill_delta_rule", partial(prefill_delta_rule, algorithm="chunked")
    )
    with set_default_torch_dtype(torch.bfloat16):
        runner = build_one_of_8_ranks(RELEASED[name][0], EAGER)
        (out,) = runner.prompts([torch.randn(3, HIDDEN)], [2], [0])
    assert out.isfinite().all()


def test_kimi_k3_still_projects_into_its_all_reduces_buffer(build):
    runner, text = build(kimi_k3, EAGER), torch.randn(4, HIDDEN)
    exact, buffer = runner.exact(text), torch.zeros(8, HIDDEN)
    runner.prompts([text[:3]], [2], [0])
    runner.layer._o_proj_out_buffer = SimpleNamespace(rows=lambda count, dtype: buffer[:count])
    assert runner.decode(text[3:], [2]).data_ptr() == buffer.data_ptr()
    assert_close(buffer[:1], exact[3:])


def test_the_commit_still_moves_qwen4_exps_other_states(build):
    build("qwen3_5", *MTP)
    sizes = {"size": SLOTS, "spec_state_size": ROWS, "speculative_num_draft_tokens": DRAFTS}
    convs = ShortConvPool(
        state_shape=(8, 9), layer_ids=[1], dtype=torch.float32, device="cpu", **sizes
    )
    ngrams = NGramPool(context_len=2, eos_token_id=0, device="cpu", **sizes)
    drafted_convs = convs.intermediate_conv_state.normal_()
    drafted_ngrams = ngrams.intermediate_context.random_(1, 1000)
    runner = Runner(make_layer(qwen4_exp), {SHORT_CONV_PART: convs, NGRAM_PART: ngrams})
    assert table(runner)["deferred state writes"] == "ebbtide"
    runner.prompts([torch.randn(3, HIDDEN)], [2], [0])
    runner.verify(torch.randn(DRAFTS, HIDDEN), [2], [3], tracks=[(1, 5)])
    assert torch.equal(convs.conv_state[0, [2, 5]], drafted_convs[0, 0, [2, 1]])
    assert torch.equal(ngrams.context[[2, 5]], drafted_ngrams[0, [2, 1]])


@pytest.mark.parametrize(("kind", "is_kept"), [(glm, True), (kimi_k3, True), (ling, False)])
def test_a_prefill_graph_keeps_its_kernels(kind, is_kept, build):
    runner = build(kind, *MTP, "--cuda-graph-backend-prefill=breakable")
    rows = table(runner)
    assert ("--disable-prefill-cuda-graph" in rows.pop("KDA prefill")) == is_kept
    assert runner.backend.supports_prefill_graph_extend() == is_kept
    assert set(rows.values()) == {"ebbtide"}


@pytest.mark.parametrize(("kind", "has_one"), [(glm, True), (kimi_k3, True), (ling, False)])
def test_the_table_says_that_a_fused_decode_is_replaced(kind, has_one, build):
    details = {part.name: part.detail for part in parts_of(build(kind, *MTP))}
    assert details["KDA decode"].startswith("replaces SGLang's fused decode") == has_one
    assert not details["KDA verify"]


def test_a_megakernel_keeps_kimi_k3(build):
    build("kimi", *MTP)
    with get_exec().kernel.override(enable_nvidia_megakernel=True):
        runner = Runner(make_layer(kimi_k3))
    assert set(table(runner).values()) == {"the megakernel runs the model's steps"}
    assert "forward_pre_o_proj" not in vars(runner.layer)
