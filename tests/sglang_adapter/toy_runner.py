"""One of SGLang's recurrent layers and its backend, on the CPU, with a stand-in for the runner."""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from sglang.srt.configs.kimi_linear import KimiLinearConfig
from sglang.srt.configs.mamba_utils import (
    KimiLinearCacheParams,
    KimiLinearStateShape,
    Mamba2CacheParams,
    Mamba2StateDType,
    Mamba2StateShape,
)
from sglang.srt.configs.qwen3_5 import Qwen3_5TextConfig
from sglang.srt.configs.qwen3_next import Qwen3NextConfig
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
    STATE_PART,
    HybridLinearAttnBackend,
    Mamba2AttnBackend,
)
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.models.kimi_linear import KimiDeltaAttention
from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet
from sglang.srt.models.qwen3_next import Qwen3GatedDeltaNet
from sglang.srt.runtime_context import get_spec
from transformers import PretrainedConfig

from checkpoints import QWEN
from ebbtide import recurrent_delta_rule
from ebbtide.engines.sglang import startup
from ebbtide.engines.sglang.state_log import hooks

HIDDEN, SLOTS, ROWS, DRAFTS = 128, 8, 4, 4
FLOAT32 = Mamba2StateDType(conv=torch.float32, temporal=torch.float32)


def mamba_params(groups, heads, state_size, head_size):
    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=heads * head_size,
        n_groups=groups,
        num_heads=heads,
        head_dim=head_size,
        state_size=state_size,
        conv_kernel=4,
    )
    return Mamba2CacheParams(shape=shape, layers=[0], dtype=FLOAT32)


def make_layer(kind):
    """`kind` is a name, or a function that builds a GDN or KDA layer."""
    torch.manual_seed(0)
    if callable(kind):
        layer = kind()
    elif kind == "mamba":
        layer = MambaMixer2(mamba_params(2, 4, 32, 16), HIDDEN, True, False, n_groups=2)
        layer.norm.forward = layer.norm.forward_native
    elif kind == "kimi":
        config = KimiLinearConfig.from_pretrained(QWEN.parent / "kimi_linear", dtype=torch.float32)
        layer = KimiDeltaAttention(0, HIDDEN, config, reduce_results=False)
    else:
        sizes = {"hidden_size": HIDDEN, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        config_class, layer_class = {
            "qwen3_5": (Qwen3_5TextConfig, Qwen3_5GatedDeltaNet),
            "qwen3_next": (Qwen3NextConfig, Qwen3GatedDeltaNet),
        }[kind]
        layer = layer_class(config_class(**sizes, dtype=torch.float32), 0)
    for weight in layer.parameters():
        weight.data.normal_(std=weight.shape[-1] ** -0.5)
    rate, value = (layer.A, -0.02) if kind == "mamba" else (layer.A_log, -4)
    rate.data.fill_(value)  # a long memory
    return layer.requires_grad_(False)


def make_batch(mode, slots, lengths, **fields):
    slots, lengths = torch.tensor(slots).long(), torch.tensor(lengths, dtype=torch.int32)
    tokens = torch.zeros(int(lengths.sum()), dtype=torch.int64)
    return ForwardBatch(
        forward_mode=mode,
        batch_size=len(slots),
        input_ids=tokens,
        req_pool_indices=slots,
        seq_lens=lengths,
        out_cache_loc=tokens,
        seq_lens_sum=len(tokens),
        extend_seq_lens=lengths,
        extend_seq_lens_cpu=lengths.tolist(),
        extend_start_loc=lengths.cumsum(0) - lengths,
        **fields,
    )


class Runner:
    """A request's row is its slot, and what nothing should read is NaN."""

    def __init__(self, layer, side_pools=None):
        """`side_pools` has the states of a model's other layers, by their part."""
        self.layer, self.is_kda = layer, hasattr(layer, "qkv_conv1d")
        self.pool = pool = MambaPool(
            size=SLOTS - 1,
            spec_state_size=ROWS - 1,
            cache_params=self._cache_params(),
            mamba_layer_ids=[0],
            device="cpu",
            speculative_num_draft_tokens=get_spec().speculative_num_draft_tokens,
            speculative_eagle_topk=get_spec().speculative_eagle_topk,
        )
        self.cache = pool.mamba2_layer_cache(0)
        for tensor in (self.cache.conv[0], self.cache.temporal):
            tensor.fill_(torch.nan)

        self.stand_in = runner = mock.MagicMock(device="cpu", dtype=torch.float32)
        runner.model, runner.is_draft_worker = torch.nn.ModuleList([layer]), False
        runner.server_args.enable_mis, runner.model_config.dtype = False, runner.dtype
        runner.model_config.hf_config = runner.model_config.hf_text_config = PretrainedConfig()
        recurrent = SimpleNamespace(mamba2_cache_params=self._cache_params())
        runner.model_config.linear_attn_registry_result = None, recurrent
        runner.spec_algorithm.supports_ragged_verify = lambda: False
        runner.req_to_token_pool.size = SLOTS
        runner.req_to_token_pool.req_to_token = range(SLOTS)
        runner.token_to_kv_pool_allocator.state.pool = pool
        runner.req_to_token_pool.get_mamba_indices = torch.Tensor.int
        runner.runner_ids.state_ids().ids = lambda slots: slots
        router = runner.token_to_kv_pool.layer_router
        router.read.return_value = SimpleNamespace(view=pool, view_layer_id=0)
        router.part_indices.return_value = {0: 0}
        views = {STATE_PART: pool} | (side_pools or {})
        router.part_view.side_effect = views.get
        self.backend = self._create_backend()

    def _cache_params(self):
        core = self.layer.attn
        sizes = {"tp_world_size": 1, "num_heads": core.num_v_heads, "head_dim": core.head_v_dim}
        if self.is_kda:
            shape = KimiLinearStateShape.create(**sizes)
            dtype = Mamba2StateDType(conv=torch.get_default_dtype(), temporal=torch.float32)
            return KimiLinearCacheParams(shape=shape, layers=[0], dtype=dtype)
        return mamba_params(core.num_k_heads, core.num_v_heads, core.head_k_dim, core.head_v_dim)

    def _create_backend(self):
        stock_class = KDAAttnBackend if self.is_kda else GDNAttnBackend
        return attention_registry._create_linear_attention_backend(self.stand_in, stock_class)

    def prompts(self, hidden, slots, prefixes, tracks=None, mode=ForwardMode.EXTEND):
        """`tracks` has each request's length and slot for the radix cache, or None."""
        fields = {"extend_prefix_lens": torch.tensor(prefixes)}
        if tracks:
            lengths, targets = torch.tensor([track or (-1, SLOTS - 1) for track in tracks]).T
            fields |= {"mamba_track_seqlens": lengths, "mamba_track_indices": targets}
            fields["mamba_track_mask"] = lengths > 0
        lengths = list(map(len, hidden))
        return self._run(torch.cat(hidden), make_batch(mode, slots, lengths, **fields)).split(
            lengths
        )

    def decode(self, hidden, slots, tracks=None, as_extend=False):
        """`tracks` has each request's slot for the radix cache, or None."""
        batch = make_batch(ForwardMode.DECODE, slots, [1] * len(slots))
        if tracks:
            batch.mamba_track_mask = torch.tensor([x is not None for x in tracks])
            batch.mamba_track_indices = torch.tensor([x or SLOTS - 1 for x in tracks])
        if as_extend:  # as DP attention has it, beside another rank's prompts
            batch._original_forward_mode, batch.forward_mode = (
                ForwardMode.DECODE,
                ForwardMode.EXTEND,
            )
        return self._run(hidden, batch)

    def verify(self, hidden, slots, accepted, tracks=None):
        """`tracks` has each request's token and slot for the radix cache, or None."""
        batch = make_batch(ForwardMode.TARGET_VERIFY, slots, [DRAFTS] * len(slots))
        batch.spec_info = SimpleNamespace(draft_token_num=DRAFTS)
        pairs = [x or (-1, SLOTS - 1) for x in tracks or [None]]
        tracked, targets = map(torch.tensor, zip(*pairs, strict=True))
        batch.mamba_track_indices = targets if tracks else None
        out = self._run(hidden, batch)
        whole = object.__new__(HybridLinearAttnBackend)
        whole.linear_attn_backend = self.backend
        last = torch.tensor(accepted).long() - 1
        tracked = tracked[: len(accepted)] if tracks else None
        with mock.patch.object(torch.Tensor, "is_xpu", True):  # lets it use Triton's interpreter
            whole.update_mamba_state_after_mtp_verify(
                last, batch.mamba_track_indices, tracked, None, batch.req_pool_indices
            )
        return out

    def _run(self, hidden, batch):
        hooks.wrap_prepare_slots(mock.Mock(), self.stand_in, batch)
        self.backend.init_forward_metadata(batch)
        is_decode = batch.logical_forward_mode.is_decode()
        forward = self.backend.forward_decode if is_decode else self.backend.forward_extend
        whole = SimpleNamespace(linear_attn_backend=self.backend, forward=forward)
        return self._call(hidden, batch, whole)

    def _call(self, hidden, batch, backend):
        with forward_context(ForwardContext(backend)):
            if type(self.layer) is KimiDeltaAttention:
                return self.layer(hidden, None, batch, None)
            if not self.is_kda:
                return self.layer(hidden, batch)
            unused = {"positions": None, "zero_allocator": None}  # the others are called by keyword
            return self.layer(hidden_states=hidden, forward_batch=batch, **unused)

    def exact(self, hidden):
        """SGLang's own layer on a whole sequence, around the plain recurrence."""
        batch = make_batch(ForwardMode.EXTEND, [1], [len(hidden)])
        return self._call(hidden, batch, SimpleNamespace(forward=plain_core))


class MambaRunner(Runner):
    """It runs only what ebbtide serves: the rest is on SGLang's compiled kernels."""

    def _cache_params(self):
        return mamba_params(2, 4, 32, 16)

    def _create_backend(self):
        self.stand_in.model_config.hf_text_config = SimpleNamespace(mamba_chunk_size=128)
        whole = SimpleNamespace(linear_attn_backend=Mamba2AttnBackend(self.stand_in))
        self.whole = startup.wrap_hybrid_backend(lambda *given: whole, self.stand_in, None)
        return whole.linear_attn_backend

    def _call(self, hidden, batch, backend):
        output = torch.empty_like(hidden)
        self.backend.forward(
            mixer=self.layer, hidden_states=hidden, output=output, layer_id=0, forward_batch=batch
        )
        return output

    def exact(self, hidden):
        layer, state, outputs = self.layer, 0, []
        z, channels, dt = layer.in_proj(hidden)[0].split([64, 192, 4], 1)
        mixed = layer.conv1d.bias + convolve(channels, layer.conv1d.weight[:, 0])
        for token, step in zip(F.silu(mixed), F.softplus(dt + layer.dt_bias), strict=True):
            x = token[:64].view(4, 16)
            B, C = token[64:].view(2, 2, 1, 32).repeat_interleave(2, 1)
            state = (
                state * (layer.A * step).exp()[:, None, None] + (step[:, None] * x)[..., None] * B
            )
            outputs.append(((state * C).sum(2) + layer.D[:, None] * x).flatten())
        return layer.out_proj(layer.norm(torch.stack(outputs), z))[0]


def convolve(channels, weight):
    return (F.pad(channels.T, (3, 0)).unfold(1, 4, 1) * weight[:, None]).sum(2).T


def plain_core(layer, forward_batch, mixed_qkv, a, b):
    heads, size = layer.num_v_heads, layer.head_k_dim
    mixed = convolve(mixed_qkv, layer.conv_weights)
    q, k, v = F.silu(mixed).unflatten(1, (-1, size)).split([layer.num_k_heads] * 2 + [heads], 1)
    if b.ndim == 3:
        a, b = a[0].reshape(-1, heads, size), b[0]
    gates = {"A_log": layer.A_log.flatten(), "dt_bias": layer.dt_bias.view(a.shape[1:])}
    gates["lower_bound"] = layer.lower_bound
    return recurrent_delta_rule(q, k, v, a, b, v.new_zeros(1, heads, size, size), **gates)[None]
