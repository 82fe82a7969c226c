"""One of SGLang's GDN or KDA layers and its backend, on the CPU, with a stand-in for the runner."""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from sglang.srt.configs.kimi_linear import KimiLinearConfig
from sglang.srt.configs.qwen3_5 import Qwen3_5TextConfig
from sglang.srt.configs.qwen3_next import Qwen3NextConfig
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.models.kimi_linear import KimiDeltaAttention
from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet
from sglang.srt.models.qwen3_next import Qwen3GatedDeltaNet

from checkpoints import QWEN
from ebbtide import recurrent_delta_rule

HIDDEN, SLOTS = 128, 8


def make_layer(kind):
    torch.manual_seed(0)
    if kind == "kimi":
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
    layer.A_log.data.fill_(-4)  # a long memory
    return layer.requires_grad_(False)


def make_batch(mode, slots, lengths, **fields):
    slots, lengths = torch.tensor(slots), torch.tensor(lengths, dtype=torch.int32)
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

    def __init__(self, layer):
        core, self.is_kda = layer.attn, isinstance(layer, KimiDeltaAttention)
        history = (3, len(core.conv_weights))[:: 1 if self.is_kda else -1]
        shapes = history, (core.num_v_heads, core.head_v_dim, core.head_k_dim)
        conv, states = (torch.full((1, SLOTS, *shape), torch.nan) for shape in shapes)
        cache = MambaPool.State(conv=[conv], temporal=states)
        pool = mock.Mock(mamba_cache=cache, enable_linear_replayssm=False)
        pool.replayssm_request_ring = False

        self.stand_in = runner = mock.MagicMock(device="cpu", dtype=torch.float32)
        runner.model, runner.is_draft_worker = torch.nn.ModuleList([layer]), False
        runner.server_args.enable_mis = False
        runner.model_config.hf_config = runner.model_config.hf_text_config = object()
        runner.spec_algorithm.supports_ragged_verify = lambda: False
        runner.req_to_token_pool.size = SLOTS
        runner.req_to_token_pool.get_mamba_indices = torch.Tensor.int
        runner.runner_ids.state_ids().ids = lambda slots: slots
        router = runner.token_to_kv_pool.layer_router
        router.part_view.return_value = pool
        router.read().view.mamba2_layer_cache.return_value = self.cache = cache.at_layer_idx(0)

        stock_class = KDAAttnBackend if self.is_kda else GDNAttnBackend
        self.backend = attention_registry._create_linear_attention_backend(runner, stock_class)
        self.layer = layer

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

    def decode(self, hidden, slots):
        return self._run(hidden, make_batch(ForwardMode.DECODE, slots, [1] * len(slots)))

    def _run(self, hidden, batch):
        self.backend.init_forward_metadata(batch)
        whole = SimpleNamespace(
            linear_attn_backend=self.backend, forward=self.backend.forward_extend
        )
        return self._call(hidden, batch, whole)

    def _call(self, hidden, batch, backend):
        arguments = (None, batch, None) if self.is_kda else (batch,)
        with forward_context(ForwardContext(backend)):
            return self.layer(hidden, *arguments)

    def exact(self, hidden):
        """SGLang's own layer on a whole sequence, around the plain recurrence."""
        batch = make_batch(ForwardMode.EXTEND, [1], [len(hidden)])
        return self._call(hidden, batch, SimpleNamespace(forward=plain_core))


def plain_core(layer, forward_batch, mixed_qkv, a, b):
    heads, size = layer.num_v_heads, layer.head_k_dim
    mixed = (F.pad(mixed_qkv.T, (3, 0)).unfold(1, 4, 1) * layer.conv_weights[:, None]).sum(2).T
    q, k, v = F.silu(mixed).unflatten(1, (-1, size)).split([layer.num_k_heads] * 2 + [heads], 1)
    if a.ndim == 4:
        a, b = a[0], b[0]
    gates = {"A_log": layer.A_log.flatten(), "dt_bias": layer.dt_bias.view(a.shape[1:])}
    return recurrent_delta_rule(q, k, v, a, b, v.new_zeros(1, heads, size, size), **gates)[None]
