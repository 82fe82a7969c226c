"""A GDN layer with random weights, its plain recurrence, and stand-ins for vLLM's kernels."""

import itertools

import torch
import torch.nn.functional as F
from engine_configs import make_gdn
from toy_engine import DEVICE
from vllm.forward_context import get_forward_context

from ebbtide import recurrent_delta_rule
from ebbtide.engines.vllm.layers.gdn import EbbtideGatedDeltaNet


def make_layer(config, prefix):
    layer = make_gdn(EbbtideGatedDeltaNet, config, prefix, reduce_results=False).to(DEVICE)
    for weight in layer.parameters():
        weight.data.normal_(std=weight.shape[-1] ** -0.5)
    layer.A_log.data.fill_(-4)  # a long memory
    layer.get_cache_checkpoint_alignment = lambda: 4  # blocks are short here
    for linear in (layer.in_proj_qkvz, layer.in_proj_ba, layer.out_proj):
        linear.quant_method.process_weights_after_loading(linear)
    return layer


def delta_rule(q, k, v, log_decay, beta):
    """The outputs from a zero state, for all tokens at once: the updates solve a triangular system.

    Arguments are `[tokens, heads, channels]`. Decays are weak enough for float64 to invert.
    """
    q, k, v, log_decay, beta = (x.double().transpose(0, 1) for x in (q, k, v, log_decay, beta))
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    decay = log_decay.cumsum(1).exp()
    earlier_keys = (k / decay).mT
    overlaps = beta * (k * decay) @ earlier_keys
    updates = torch.linalg.solve_triangular(overlaps, beta * v, upper=False, unitriangular=True)
    outputs = ((q * decay) @ earlier_keys).tril() @ updates * q.shape[2] ** -0.5
    return outputs.transpose(0, 1)


def exact_outputs(layer, hidden):
    heads = layer.heads
    counts = [heads.key_heads, heads.key_heads, heads.value_heads]
    qkv, z = layer.in_proj_qkvz(hidden)[0].tensor_split([sum(counts) * heads.key_dim], 1)
    b, a = layer.in_proj_ba(hidden)[0].chunk(2, 1)
    mixed = (F.pad(qkv.T, (3, 0)).unfold(1, 4, 1) * layer.conv1d.weight).sum(2).T
    q, k, v = F.silu(mixed).unflatten(1, (sum(counts), -1)).split(counts, 1)
    q, k = (x.repeat_interleave(heads.value_heads // heads.key_heads, 1) for x in (q, k))
    log_decay = -layer.A_log.exp() * F.softplus(a + layer.dt_bias)
    o = delta_rule(q, k, v, log_decay[..., None], b.sigmoid()[..., None]).to(v.dtype)
    normed = F.rms_norm(o, o.shape[2:], layer.norm.weight, layer.norm.eps)
    return layer.out_proj(normed.flatten(1) * F.silu(z))[0]


def prefill_on_cpu(layer, qkv, b, a, out):
    """Stands in for vLLM's GPU-only prefill, and reads the same metadata."""
    batch = get_forward_context().attn_metadata[layer.prefix]
    if batch is None:
        return
    assert batch.num_decodes == 0
    assert batch.spec_sequence_masks is None
    assert batch.num_actual_tokens == len(qkv) == batch.non_spec_query_start_loc[-1]
    blocks = -(-batch.non_spec_query_start_loc.diff() // 8)
    assert batch.nums_dict[8]["mlist"].bincount().tolist() == blocks.tolist()

    conv_state, state = layer.kv_cache
    bounds = itertools.pairwise(batch.non_spec_query_start_loc.tolist())
    rows = zip(batch.non_spec_state_indices_tensor, batch.has_initial_state, bounds, strict=True)
    for slot, resumes, (start, end) in rows:
        if not resumes:
            conv_state[slot], state[slot] = 0, 0
        inputs = torch.cat([conv_state[slot, :3], qkv[start:end]])
        conv_state[slot, :3] = inputs[-3:]
        mixed = F.silu(F.conv1d(inputs.T, layer.conv1d.weight, groups=inputs.shape[1])).T
        heads = mixed.unflatten(1, (-1, layer.head_k_dim))
        key_heads = layer.heads.key_heads
        q, k, v = heads.tensor_split([key_heads, 2 * key_heads], 1)
        out[start:end] = recurrent_delta_rule(
            *(q, k, v, a[start:end], b[start:end], state[slot][None]),
            A_log=layer.A_log,
            dt_bias=layer.dt_bias,
        )


def norm_on_cpu(x, z, weight, out, eps, heads, head_dim, norm_before_gate, activation, scale):
    assert norm_before_gate
    normed = F.rms_norm(x.unflatten(1, (heads, head_dim)), (head_dim,), weight, eps)
    gate = {"silu": F.silu, "sigmoid": torch.sigmoid}[activation]
    out.copy_(normed.flatten(1) * gate(z) / (1 if scale is None else scale))
