"""Two of SGLang's recurrent layers as a model, with tiny heads and a long memory."""

import json
from functools import partial

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.kimi_linear import KimiDeltaAttention
from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet

from checkpoints import KIMI, NEMOTRON, QWEN

HIDDEN, HEAD, LAYERS = 32, 16, 2
VOCABULARY = LAYERS * HIDDEN
CHUNK = 8  # the radix cache keeps a prompt's state at a multiple of this

# Each model ends with an attention layer, which gives SGLang its KV pool and is never built.
SHAPES = {
    "gdn": (
        QWEN,
        {
            "layer_types": ["linear_attention"] * LAYERS + ["full_attention"],
            "full_attention_interval": LAYERS + 1,
            "num_hidden_layers": LAYERS + 1,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": HEAD,
            "linear_value_head_dim": HEAD,
        },
    ),
    "kda": (
        KIMI,
        {
            "num_hidden_layers": LAYERS + 1,
            "linear_attn_config": {
                "kda_layers": list(range(1, LAYERS + 1)),
                "full_attn_layers": [LAYERS + 1],
                "num_heads": 2,
                "head_dim": HEAD,
                "short_conv_kernel_size": 4,
            },
            "v_head_dim": HEAD,
        },
    ),
    "mamba": (
        NEMOTRON,
        {
            "layers_block_type": ["linear_attention"] * LAYERS + ["full_attention"],
            "n_groups": 1,
            "mamba_n_groups": 1,
            "mamba_num_heads": 2,
            "mamba_head_dim": HEAD,
            "ssm_state_size": HEAD,
            "expand": 1,
            "chunk_size": CHUNK,
        },
    ),
}


def write_config(family, folder):
    source, shape = SHAPES[family]
    config = json.loads((source / "config.json").read_text()) | shape
    config |= {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "mamba_chunk_size": CHUNK}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    return folder


class TinyModel(torch.nn.Module):
    def __init__(self, family, config):
        super().__init__()
        torch.manual_seed(0)
        self.family, self.config = family, config
        self.layers = torch.nn.ModuleList(self._build(n) for n in range(LAYERS))
        for weight in self.requires_grad_(False).parameters():
            weight.normal_(std=weight.shape[-1] ** -0.5)
        for layer in self.layers:
            rate, value = (layer.A, -0.02) if family == "mamba" else (layer.A_log, -4)
            rate.fill_(value)
            norm = layer.o_norm if family == "kda" else layer.norm
            norm.weight.uniform_(0.5, 1.5)
            norm.forward = partial(_gated_norm, family, norm)
        self.embeddings = torch.randn(VOCABULARY, HIDDEN)

    def _build(self, index):
        if self.family == "gdn":
            return Qwen3_5GatedDeltaNet(self.config, index)
        if self.family == "kda":
            return KimiDeltaAttention(index, HIDDEN, self.config, reduce_results=False)
        return MambaMixer2(self.config.mamba2_cache_params, HIDDEN, True, False, n_groups=1)

    def forward(self, input_ids, positions, forward_batch):
        """In place of logits, gives every token's outputs from all layers, side by side."""
        hidden, outputs = self.embeddings[input_ids], []
        for index, layer in enumerate(self.layers):
            outputs.append(self._mix(index, layer, hidden, forward_batch))
            hidden = hidden + outputs[-1]
        return LogitsProcessorOutput(next_token_logits=torch.cat(outputs, 1))

    def _mix(self, index, layer, hidden, batch):
        if self.family == "gdn":
            return layer(hidden, batch)
        if self.family == "kda":
            return layer(hidden, None, batch, None)
        return get_attn_backend().linear_attn_backend.forward(
            mixer=layer,
            hidden_states=hidden,
            output=None,
            layer_id=index,
            forward_batch=batch,
            use_triton_causal_conv=True,
        )


def _gated_norm(family, norm, x, z):
    """In place of SGLang's Triton kernels."""
    if family == "mamba":
        return F.rms_norm(x * F.silu(z), norm.weight.shape, norm.weight, norm.variance_epsilon)
    gate = z.sigmoid() if family == "kda" else F.silu(z)
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps) * gate.view(x.shape)
