"""SGLang's recurrent layers on our backends, and the rules that leave them to its own."""

import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cpu_kernels import MAMBA_PREFILL
from launches import FLAG, MTP, NO_LOG, start_scheduler
from sglang.kernels.ops.mamba.triton_ops import ssu_dispatch
from sglang.srt import distributed
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.linear import gdn_backend, kda_backend
from sglang.srt.layers.attention.linear.kernels import gdn_flashinfer
from sglang.srt.layers.attention.linear.selection import LinearAttnLaunch
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from sglang.srt.layers.attention.mamba import mamba as stock_mamba
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.runtime_context import override_platform
from toy_runner import DRAFTS, HIDDEN, SLOTS, MambaRunner, Runner, make_batch, make_layer

from ebbtide.engines.common import rules
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.sglang import api, startup
from ebbtide.engines.sglang.layers import delta, delta_choice, mamba, mamba_prefill
from ebbtide.engines.sglang.layers.delta import DeltaBackend
from ebbtide.engines.sglang.selection import current_settings
from ebbtide.engines.sglang.state_log.cache import LoggedCache

each_kind = pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_next", "kimi", "mamba"])
LOG_ROUNDING = torch.finfo(torch.float16).eps


@pytest.fixture
def build(monkeypatch, tmp_path):
    def chosen():
        """On an H100, prefill defaults to FlashInfer's, which can't be built here."""
        launch = LinearAttnLaunch.from_published()
        ours = current_settings() and not launch.prefill_backend and current_settings().gdn_prefill
        decode = launch.decode_backend or "triton"
        names = (decode, "flashinfer" if ours else "triton", launch.verify_backend or decode)
        return LinearAttnBackends(*map(LinearAttnKernelBackend, names))

    def start_alone(*options):
        start_scheduler(*options)
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/group", 0, "gloo")
        distributed.initialize_model_parallel("gloo")

    def run(kind, *options, flag=FLAG, as_on_an_h100=False, start=start_alone):
        start(*flag, *options)
        triton = LinearAttnBackends(*[LinearAttnKernelBackend.TRITON] * 3)
        for module in (gdn_backend, kda_backend, api):
            monkeypatch.setattr(
                module, "bound_linear_attn_backends", chosen if as_on_an_h100 else lambda: triton
            )
        return (MambaRunner if kind == "mamba" else Runner)(make_layer(kind))

    monkeypatch.setattr(rules, "prefill_limit", lambda layer: None)  # it runs in fp32
    monkeypatch.setattr(*MAMBA_PREFILL)
    yield run
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def build_on_a_b200(build, monkeypatch):
    """There, SGLang itself chooses FlashInfer for a bf16 state. Its kernels are mocks here."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (10, 0))
    for module, name in ((gdn_flashinfer, "GDN"), (kda_backend, "KDA")):
        kernel = mock.Mock(name="FlashInfer", uses_state_checkpoints=False)
        monkeypatch.setattr(module, f"FlashInfer{name}Kernel", lambda kernel=kernel: kernel)
    for module in (gdn_backend, kda_backend):
        monkeypatch.setattr(module, "is_cuda", lambda: True)
    monkeypatch.setattr(kda_backend, "_validate_flashinfer_kda_prefill", mock.Mock())

    def run(kind, *options):
        options = "--mamba-ssm-dtype=bfloat16", "--decode-attention-backend=triton", *options
        with override_platform(is_sm100=True):
            return build(kind, *options, as_on_an_h100=True)

    return run


def parts_of(runner):
    backend = getattr(runner, "whole", SimpleNamespace(linear_attn_backend=runner.backend))
    return startup.parts(runner.stand_in, backend, current_settings())


def table(runner):
    return {part.name: part.fallback_reason or part.served_by for part in parts_of(runner)}


def assert_close(actual, exact, error=1e-4):
    assert (actual - exact).norm() <= error * exact.norm()


@each_kind
def test_prompts_in_chunks_mixed_batches_and_padded_decodes(kind, build):
    runner = build(kind)
    first, second = torch.randn(2, 24, HIDDEN)
    outputs = [[x] for x in runner.prompts([first[:9], second[:2]], [3, 5], [0, 0])]
    mixed = runner.prompts([first[9:20], second[2:3]], [3, 5], [9, 2], mode=ForwardMode.MIXED)
    for own, more in zip(outputs, mixed, strict=True):
        own.append(more)
    junk = 1e4 if kind == "mamba" else torch.nan  # Mamba-2's gate goes through SGLang's norm.
    for t in range(2):
        hidden = torch.stack([first[20 + t], second[3 + t], *torch.full((3, HIDDEN), junk)])
        out = runner.decode(hidden, [3, 5, 0, -1])  # and a row of another rank's
        assert not out[2:].any()
        outputs[0].append(out[:1]), outputs[1].append(out[1:2])
    assert_close(torch.cat(outputs[0]), runner.exact(first[:22]))
    assert_close(torch.cat(outputs[1]), runner.exact(second[:5]))
    assert runner.cache.temporal[[0, 1, 2, 4, 6, 7]].isnan().all()


@each_kind
def test_the_radix_cache_gets_the_states_that_it_asks_for(kind, build):
    runner = build(kind)
    texts = torch.randn(3, 140, HIDDEN)
    runner.prompts([texts[1, :64]], [2], [0])
    # In mid-prompt; at the end of a later chunk; and not at all.
    prompts = [texts[0, :100], texts[1, 64:128], texts[2, :70]]
    runner.prompts(prompts, [1, 2, 3], [0, 64, 0], tracks=[(100, 4), (128, 5), None])
    assert runner.cache.temporal[6:].isnan().all()
    resumed = runner.prompts([texts[0, 64:70], texts[1, 128:]], [4, 5], [64, 128])
    assert_close(resumed[0], runner.exact(texts[0, :70])[64:])
    assert_close(resumed[1], runner.exact(texts[1])[128:])


@pytest.mark.parametrize("kind", ["qwen3_5", "kimi", "mamba"])
def test_decodes_rarely_write_their_states_and_track_exact_ones(kind, build):
    runner, texts = build(kind), torch.randn(2, 20, HIDDEN)
    for pool in (runner.cache.conv[0], runner.cache.temporal):
        pool[[2, 5]] = 0
    exact, writes = torch.stack([runner.exact(text) for text in texts]), 0
    for t in range(20):
        before, tracks = runner.cache.temporal[2].clone(), [{17: 3}.get(t), None, None]
        out = runner.decode(torch.cat([texts[:, t], texts[:1, t]]), [2, 5, 0], tracks)
        assert_close(out[:2], exact[:, t], LOG_ROUNDING)
        writes += not torch.equal(runner.cache.temporal[2], before)
    assert writes == 1
    assert_close(runner.decode(texts[0, 18:19], [3]), exact[0, 18:19], LOG_ROUNDING)
    assert runner.cache.temporal[[0, 1, 4, 6, 7]].isnan().all()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((x, []) for x in ("qwen3_5", "qwen3_next", "kimi", "mamba")),
        ("kimi", NO_LOG),
        ("mamba", NO_LOG),
    ],
)
def test_verify_keeps_the_accepted_drafts_and_tracks_states(kind, options, build):
    runner = build(kind, *MTP, *options)
    assert table(runner)["deferred state writes"] == "ebbtide"
    assert not runner.pool.mamba_cache.intermediate_ssm.numel()
    for pool in (runner.cache.conv[0], runner.cache.temporal):
        pool[[2, 5]] = 0
    texts = {2: [], 5: []}

    def step(slots, accepted, tracks=None):
        # Two more requests than the log has rows, and a token of another rank's.
        padded = [*slots, 0, *[-1] * (SLOTS - 1)]
        hidden = torch.randn(len(padded) * DRAFTS + 1, HIDDEN)
        hidden[len(slots) * DRAFTS :] = 0
        out = runner.verify(hidden, padded, accepted, tracks and [*tracks, *[None] * SLOTS])
        assert not out[len(slots) * DRAFTS :].any()
        for n, slot in enumerate(slots):
            own, before = slice(n * DRAFTS, (n + 1) * DRAFTS), texts[slot]
            exact = runner.exact(torch.stack([*before, *hidden[own]]))[-DRAFTS:]
            assert_close(out[own], exact, LOG_ROUNDING)
            texts[slot] = [*before, *hidden[own][: accepted[n]]]
            if tracks and tracks[n]:
                texts[tracks[n][1]] = [*before, *hidden[own][: tracks[n][0] + 1]]

    step([2, 5], [4, 1])
    step([5, 2], [3, 2], tracks=[(0, 1), None])
    step([2, 5], [4, 2], tracks=[(2, 3), (1, 4)])
    step([1, 3], [1, 4])
    step([4, 2], [2, 2])
    assert runner.cache.temporal[[0, 6, 7]].isnan().all()


def pool_bytes(runner):
    return torch.cat(
        [x.flatten().view(torch.int8) for x in (*runner.cache.conv, runner.cache.temporal)]
    )


@pytest.mark.parametrize(
    ("slots", "tokens", "has_log"),
    [([], 0, True), ([], 2, True), ([0], DRAFTS + 2, True), ([], 0, False)],
)
@each_kind
def test_an_idle_rank_verifies_and_commits_nothing(
    kind, slots, tokens, has_log, build, monkeypatch
):
    monkeypatch.setenv("EBBTIDE_SETTINGS", json.dumps({"deferred_state": has_log}))
    runner = build(kind, *MTP)
    before = pool_bytes(runner)
    out = runner.verify(torch.randn(tokens, HIDDEN), slots, [])
    assert torch.equal(out, torch.zeros(tokens, HIDDEN))
    assert torch.equal(pool_bytes(runner), before)


@each_kind
def test_an_idle_rank_decodes_and_prefills_nothing(kind, build):
    """Beside other ranks' prompts, SGLang makes one up for it, in the null slot."""
    runner = build(kind)
    before = pool_bytes(runner)
    hidden = torch.randn(2, HIDDEN)
    assert runner.decode(hidden[:0], []).shape == (0, HIDDEN)
    for out in (runner.decode(hidden, []), *runner.prompts([hidden], [0], [0])):
        assert torch.equal(out, torch.zeros_like(hidden))
    assert torch.equal(pool_bytes(runner), before)


@each_kind
def test_a_prompt_of_one_token_joins_verifies(kind, build):
    runner, (first, second) = build(kind, *MTP), torch.randn(2, 12, HIDDEN)
    runner.prompts([first[:3]], [2], [0])
    runner.verify(first[3:7], [2], [2])
    runner.prompts([second[:1], first[5:6]], [5, 2], [0, 5], mode=ForwardMode.MIXED)
    out = runner.verify(torch.cat([first[6:10], second[1:5]]), [2, 5], [4, 4])
    assert_close(out[:DRAFTS], runner.exact(first[:10])[6:], LOG_ROUNDING)
    assert_close(out[DRAFTS:], runner.exact(second[:5])[1:], LOG_ROUNDING)


@pytest.mark.parametrize("kind", ["qwen3_5", "mamba"])
@pytest.mark.parametrize(
    ("options", "variable", "value", "reason"),
    [
        (NO_LOG, "EBBTIDE_SETTINGS", "", "streaming sessions"),
        (["--disaggregation-mode=prefill"], "EBBTIDE_SETTINGS", "", "doesn't decode"),
        (MTP, "EBBTIDE_SETTINGS", '{"deferred_state": false}', "switched off"),
        ([*MTP, "--enable-torch-compile"], "EBBTIDE_SETTINGS", "", "torch-compile"),
        (MTP, "SGLANG_ENABLE_PP_SPEC", "1", "pipeline"),
        ([*MTP, "--speculative-eagle-topk=2"], "EBBTIDE_SETTINGS", "", "a tree"),
        ([*MTP, "--speculative-num-steps=16"], "EBBTIDE_SETTINGS", "", "17 tokens"),
    ],
)
def test_what_has_no_log_says_why(kind, options, variable, value, reason, build, monkeypatch):
    monkeypatch.setenv(variable, value)
    runner = build(kind, *options)
    assert reason in table(runner)["deferred state writes"]
    assert not isinstance(runner.pool.mamba_cache, LoggedCache)


def test_only_the_states_are_sent_to_other_servers(build):
    runner = build("qwen3_5", *MTP)
    addresses, *_ = runner.pool.get_contiguous_buf_infos()
    assert addresses == [x.data_ptr() for x in (runner.cache.conv[0], runner.cache.temporal)]


def test_a_verify_that_misses_its_step_is_an_error(build):
    runner = build("qwen3_5", *MTP)
    batch = make_batch(ForwardMode.TARGET_VERIFY, [1], [DRAFTS])
    with pytest.raises(RuntimeError, match="deferred_state"):
        runner.backend.forward_extend(runner.layer.attn, batch, None, None, None)


def test_a_decode_without_a_log_lets_sglang_track_its_state(build, monkeypatch):
    runner, tracked = build("qwen3_5", *NO_LOG), []
    runner.prompts([torch.randn(3, HIDDEN)], [2], [0])

    def track(batch, conv, states, slots, layer_id):
        tracked.append(states[slots])

    monkeypatch.setattr(runner.backend, "_track_mamba_state_decode", track)
    runner.decode(torch.randn(1, HIDDEN), [2])
    assert torch.equal(*tracked, runner.cache.temporal[2:3])


def test_gdn_keeps_the_kernel_class_that_stores_tuples_and_drops_flashinfer(build):
    runner = build("qwen3_5", *MTP, as_on_an_h100=True)
    dispatcher = runner.backend.kernel_dispatcher
    runner.backend._assert_lossless_verify_kernel()
    assert type(dispatcher.verify_kernel).__module__.startswith("ebbtide")
    assert type(dispatcher.tree_verify_kernel) is gdn_backend.TritonGDNKernel
    parts = ("GDN decode", "GDN verify", "GDN prefill", "deferred state writes")
    assert table(runner) == dict.fromkeys(parts, "ebbtide")


@pytest.mark.parametrize(
    ("options", "settings", "parts", "reason"),
    [
        ([], '{"gdn_decode": false}', "decode prefill", "switched off by gdn_decode"),
        ([], '{"gdn_prefill": false}', "prefill", "switched off by gdn_prefill"),
        (["--linear-attn-prefill-backend=triton"], "", "prefill", "backend is triton"),
        (["--enable-linear-replayssm", "--disable-radix-cache"], "", "decode prefill", "ReplaySSM"),
        (["--enable-deterministic-inference"], "", "decode prefill", "deterministic"),
        ([*MTP, "--speculative-eagle-topk=2"], "", "verify", "a tree"),
    ],
)
def test_what_stays_with_sglang_says_why(options, settings, parts, reason, build, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", settings)
    runner = build("qwen3_5", *options)
    rows = {name[4:]: why for name, why in table(runner).items() if name.startswith("GDN")}
    assert [name for name, why in rows.items() if why != "ebbtide"] == parts.split()
    assert all(reason in rows[name] for name in parts.split())
    assert isinstance(runner.backend, DeltaBackend) == ("forward" in vars(runner.layer))
    assert isinstance(runner.backend, DeltaBackend) == ("decode" not in parts)


@pytest.mark.parametrize("kind", ["qwen3_5", "kimi"])
def test_a_named_kernel_is_replaced_and_the_table_says_so(kind, build, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (9, 0))
    runner = build(kind, *MTP, "--linear-attn-decode-backend=flashinfer", as_on_an_h100=True)
    steps = [(x.served_by, x.detail) for x in parts_of(runner) if x.switch.endswith("_decode")]
    assert steps == [("ebbtide", "replaces --linear-attn-decode-backend flashinfer")] * 2
    assert type(runner.backend.kernel_dispatcher.verify_kernel).__module__.startswith("ebbtide")
    assert table(runner)["deferred state writes"] == "ebbtide"


@pytest.mark.parametrize(
    ("options", "replaced"),
    [
        (["--linear-attn-verify-backend=flashinfer"], ["verify"]),
        (["--linear-attn-decode-backend=cutedsl"], ["decode"]),
        (["--linear-attn-backend=flashinfer"], ["decode", "verify"]),
        (["--linear-attn-backend=flashinfer", "--linear-attn-verify-backend=triton"], ["decode"]),
        (["--linear-attn-backend=flashinfer", "--linear-attn-decode-backend=triton"], []),
        (["--linear-attn-backend=flashkda"], []),
    ],
)
def test_only_a_phase_whose_kernel_was_named_says_replaces(options, replaced, build, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (9, 0))
    parts = parts_of(build("kimi", *MTP, *options))
    assert [part.name[4:] for part in parts if part.detail.startswith("replaces")] == replaced


def test_a_replaced_flashinfer_verify_is_committed_without_a_radix_cache(build, monkeypatch):
    """There, SGLang would leave the accepted state for FlashInfer's next verify to find."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (9, 0))
    options = "--linear-attn-verify-backend=flashinfer", "--disable-radix-cache"
    runner, text = build("kimi", *MTP, *options, as_on_an_h100=True), torch.randn(9, HIDDEN)
    runner.prompts([text[:3]], [2], [0])
    runner.verify(text[3:7], [2], [2])
    assert_close(runner.verify(text[5:], [2], [1]), runner.exact(text)[5:], LOG_ROUNDING)


@pytest.mark.parametrize("kind", ["qwen3_5", "kimi"])
def test_small_decodes_stay_on_the_flashinfer_that_sglang_chose(kind, build_on_a_b200, monkeypatch):
    """A request's state takes 256 KiB in both layers."""
    monkeypatch.setattr(delta, "DECIDING_BYTES", 600 << 10)
    runner, texts = build_on_a_b200(kind), torch.randn(3, 4, HIDDEN)
    decode, *_ = parts_of(runner)
    assert (decode.served_by, decode.detail) == ("ebbtide", "replaces FlashInfer from 3 requests")
    assert isinstance(runner.backend.kernel_dispatcher.decode_kernel, mock.Mock)
    batches = (make_batch(ForwardMode.DECODE, [1] * n, [1] * n) for n in range(5))
    assert list(map(runner.backend.takes_step, batches)) == [True, False, False, True, True]
    runner.prompts(list(texts[:, :3]), [1, 2, 3], [0] * 3)
    assert_close(runner.decode(texts[:, 3], [1, 2, 3])[1], runner.exact(texts[1])[3])


@pytest.mark.parametrize("kind", ["qwen3_5", "kimi"])
def test_the_log_replaces_the_flashinfer_verify_that_sglang_chose(kind, build_on_a_b200):
    options = [*MTP, "--disable-radix-cache"]
    runner, text = build_on_a_b200(kind, *options), torch.randn(9, HIDDEN)
    _, verify, *_ = parts_of(runner)
    assert (verify.served_by, verify.detail) == ("ebbtide", "replaces FlashInfer")
    runner.prompts([text[:3]], [2], [0])
    runner.verify(text[3:7], [2], [2])
    assert_close(runner.verify(text[5:], [2], [1]), runner.exact(text)[5:], LOG_ROUNDING)


@pytest.mark.parametrize("options", [[], ["--linear-attn-verify-backend=flashinfer"]], ids=str)
def test_without_a_log_only_a_named_verify_is_replaced(options, build_on_a_b200, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", '{"deferred_state": false}')
    runner = build_on_a_b200("qwen3_5", *MTP, *options)
    dispatcher = runner.backend.kernel_dispatcher
    assert table(runner)["GDN verify"] == ("ebbtide" if options else delta_choice.KEEPS_VERIFY)
    assert isinstance(dispatcher.verify_kernel, mock.Mock) == (not options)
    assert isinstance(dispatcher.decode_kernel, mock.Mock)


def test_a_model_of_mamba_layers_alone_has_a_table_too(build, monkeypatch, log):
    runner = build("mamba", *MTP).stand_in
    runner.model_config.attention_arch = AttentionArch.SSM
    monkeypatch.setattr(startup, "current_settings", lambda: Settings(require=("deferred_state",)))
    with pytest.raises(RuntimeError, match=r"deferred_state is required.*no attention layers"):
        attention_backend_setup.build_attention_backends(model_runner=runner)
    assert log.records[-1].levelname == "WARNING"


@pytest.mark.parametrize("is_ours", [True, False])
def test_sglangs_scan_is_compiled_and_planned_only_where_it_runs(is_ours, build, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", json.dumps({"mamba_prefill": is_ours}))
    runner, precompile = build("mamba"), mock.Mock()
    served_by = "ebbtide" if is_ours else "switched off by mamba_prefill"
    assert table(runner)["Mamba-2 prefill"] == served_by
    mamba_prefill.wrap_precompile(precompile, runner.stand_in)
    assert precompile.called != is_ours

    fields = {"extend_prefix_lens": torch.tensor([0, 9]), "extend_num_tokens": 7}
    runner.backend.init_forward_metadata(make_batch(ForwardMode.EXTEND, [1, 2], [3, 4], **fields))
    metadata = runner.backend.forward_metadata
    assert (metadata.mixed_metadata is None) == is_ours
    assert (metadata.num_prefills, metadata.num_prefill_tokens, metadata.num_decodes) == (2, 7, 0)


def test_a_model_without_mamba_layers_still_precompiles(build):
    precompile = mock.Mock()
    mamba_prefill.wrap_precompile(precompile, build("qwen3_5").stand_in)
    assert precompile.called


def make_mamba1():
    """Its conv is the identity, since SGLang has that kernel only with a GPU."""
    names = [f"causal_conv1d_{x}{y}" for x in ("fn", "update") for y in ("", "_triton")]
    with mock.patch.dict(vars(stock_mamba), dict.fromkeys(names, lambda x, *args, **options: x)):
        from sglang.srt.layers.attention.mamba.mamba1 import MambaMixer1

    sizes = {"intermediate_size": 32, "state_size": 16, "conv_kernel": 4, "time_step_rank": 8}
    return MambaMixer1(hidden_size=HIDDEN, use_conv_bias=True, use_bias=False, **sizes)


@pytest.mark.parametrize(
    ("state", "settings", "decode"),
    [
        ("float", "", "ebbtide"),
        ("bfloat16", "", "needs an fp32 state"),
        ("float", '{"mamba_decode": false}', "switched off by mamba_decode"),
    ],
)
def test_mamba1_is_in_the_table(state, settings, decode, build, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", settings)
    runner = build("mamba")
    runner.stand_in.model, runner.whole = make_mamba1(), runner.backend
    states = getattr(runner.pool.mamba_cache.temporal, state)()
    runner.pool.mamba_cache = type(runner.pool.mamba_cache)(conv=[], temporal=states)
    assert table(runner) == {
        "Mamba-1 decode": decode,
        "deferred state writes": "the log has no layout for Mamba-1",
        "Mamba-1 prefill": rules.NO_KERNEL,
    }


def test_our_mamba1_decode_is_sglangs_scan(build):
    build("mamba")
    ssu_dispatch.initialize_mamba_selective_state_update_backend(api.get_context().server_args)
    ssu_dispatch._mamba_ssu_backend._kernel = None
    layer, requests = make_layer(make_mamba1), mamba.LEAST_DECODES
    (x, gate, out), A = torch.randn(3, requests, 32), -torch.rand(32, 16)
    states = torch.randn(requests + 1, 32, 1, 16)
    before, slots = states.clone(), torch.arange(requests, 0, -1).int()
    conv = {"conv_state": x, "conv_weights": x, "use_triton_causal_conv": False}
    layer._forward_decode(
        x=x, gate=gate, out=out, A=A, ssm_state=states, state_indices=slots, **conv
    )
    dt, B, C = layer._ssm_params(x)
    for n, slot in enumerate(slots):
        token = {"x": x[n, None], "dt": F.softplus(dt[n, None]), "B": B[n, None], "C": C[n, None]}
        state, y = layer._selective_scan(**token, A=A, h0=before[slot, :, 0])
        assert_close(states[slot, :, 0], state)
        assert_close(out[n], (y[0] + x[n] * layer.D) * F.silu(gate[n]))


def test_a_named_mamba_kernel_is_replaced_and_the_table_says_so(build, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.mamba", mock.Mock())
    with override_platform(has_flashinfer=True):
        runner = build("mamba", *MTP, "--mamba-backend=flashinfer")
    steps, log, _ = parts_of(runner)
    assert (steps.served_by, log.served_by) == ("ebbtide", "ebbtide")
    assert steps.detail == "replaces --mamba-backend flashinfer"


@pytest.mark.parametrize(
    ("options", "settings", "level"),
    [([], "", "INFO"), (NO_LOG, "", "WARNING"), ([], '{"deferred_state": false}', "INFO")],
)
def test_the_table_warns_of_a_log_that_is_lost(options, settings, level, build, monkeypatch, log):
    monkeypatch.setenv("EBBTIDE_SETTINGS", settings)
    parts = parts_of(build("qwen3_5", *options))
    startup.report(parts, current_settings())
    assert log.records[-1].levelname == level


@pytest.mark.parametrize(
    ("required", "reason"),
    [("gdn_decode", None), ("deferred_state", "sessions"), ("kda_decode", "no layer has")],
)
def test_a_required_part_stops_the_scheduler(required, reason, build, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SETTINGS", f'{{"require": ["{required}"]}}')
    parts = parts_of(build("qwen3_5", *NO_LOG))
    refused = pytest.raises(RuntimeError, match=f"{required} is required.*{reason}")
    with refused if reason else nullcontext():
        startup.report(parts, current_settings())


def test_the_table_is_in_the_metrics(build, monkeypatch, tmp_path):
    from prometheus_client import REGISTRY

    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    startup.report(parts_of(build("qwen3_5", *NO_LOG)), current_settings())
    (layers,) = (x for x in REGISTRY.collect() if x.name == "ebbtide:layers")
    served = {x.labels["part"]: (x.labels["served_by"], x.value) for x in layers.samples}
    assert (served["GDN decode"], served["deferred state writes"]) == (("ebbtide", 1), ("off", 1))


@pytest.mark.parametrize(("kind", "is_declined"), [("qwen3_5", True), ("kimi", False)])
def test_gdn_that_rounds_beta_stays_with_sglang(kind, is_declined, build):
    runner = build(kind)
    runner.stand_in.model_config.hf_config.gdn_round_beta_to_input_dtype = True
    runner.backend = runner._create_backend()
    reason = "the model's config sets gdn_round_beta_to_input_dtype" if is_declined else None
    assert getattr(runner.backend, delta_choice.DECISION).reasons.step == reason
    assert getattr(runner.backend, "_round_beta_to_input_dtype", False) == is_declined


def test_a_layer_of_another_class_stays_with_sglang(build):
    layer = build("kimi").layer
    del layer.forward
    layer.__class__ = type("K3Attention", (type(layer),), {})
    assert table(Runner(layer))["KDA decode"].endswith(".K3Attention")


def test_without_the_flag_nothing_changes(build):
    runner = build("qwen3_5", flag=[])
    assert type(runner.backend) is gdn_backend.GDNAttnBackend
    assert "forward" not in vars(runner.layer)


def test_an_mla_layer_counts_once(build):
    from sglang.srt.layers.radix_attention import RadixAttention

    runner = build("kimi")
    modules = [RadixAttention(2, size, 1.0, 1, layer) for layer in (3, 7) for size in (576, 192)]
    runner.stand_in.model = torch.nn.ModuleList(modules)
    assert list(parts_of(runner).values()) == [2]
