"""A KDA layer with random weights, its plain recurrence, and stand-ins for vLLM's kernels."""

import torch
import torch.nn.functional as F
from engine_configs import make_gdn
from toy_engine import DEVICE
from toy_gdn import delta_rule

from ebbtide import recurrent_delta_rule
from ebbtide.engines.vllm.layers.kimi_linear import EbbtideKimiDeltaAttention


def ready(model):
    for name, module in model.named_modules():
        if getattr(module, "quant_method", None) and not name.endswith("conv1d"):
            module.quant_method.process_weights_after_loading(module)
    return model


def make_layer(config, prefix):
    layer = make_gdn(EbbtideKimiDeltaAttention, config, prefix).to(DEVICE)
    layer.o_proj.reduce_results = False
    for weight in layer.parameters():
        weight.data.normal_(std=weight.shape[-1] ** -0.5)
    layer.A_log.data.fill_(-4)  # a long memory
    layer.get_cache_checkpoint_alignment = lambda: 4  # blocks are short here
    return ready(layer)


def exact_outputs(layer, hidden):
    heads, dim = layer.local_num_heads, layer.head_dim
    qkv, beta, f_a = layer.in_proj_qkvgfab(hidden)[0].split([3 * heads * dim, heads, dim], 1)
    mixed = (F.pad(qkv.T, (3, 0)).unfold(1, 4, 1) * layer.conv1d.weight).sum(2).T
    q, k, v = F.silu(mixed).unflatten(1, (3, heads, dim)).unbind(1)
    raw = (layer.f_b_proj(f_a)[0] + layer.dt_bias).unflatten(1, (heads, dim))
    rate = layer.A_log.exp()[:, None]
    bound = layer.gate_lower_bound
    g = bound * torch.sigmoid(rate * raw) if bound else -rate * F.softplus(raw)
    o = delta_rule(q, k, v, g, beta.sigmoid()[..., None]).to(v.dtype)
    z = layer.g_b_proj(layer.g_a_proj(hidden)[0])[0]
    normed = F.rms_norm(o, (dim,), layer.o_norm.weight, layer.o_norm.eps)
    return layer.o_proj(normed.flatten(1) * z.sigmoid())[0]


def chunks_on_cpu(*, q, k, v, initial_state, cu_seqlens, **given):
    """Stands in for each of vLLM's chunked kernels, which take g and beta raw or computed."""
    beta = given["raw_beta"].sigmoid() if "raw_beta" in given else given["beta"]
    if (g := given.get("g")) is None:
        raw = given["raw_g"] + given["g_bias"].view(q.shape[2:])
        rate, bound = given["A_log"].exp().view(-1, 1), given.get("lower_bound")
        g = bound * torch.sigmoid(rate * raw) if bound else -rate * F.softplus(raw)
    out = recurrent_delta_rule(
        q[0], k[0], v[0], g[0], beta[0], initial_state, cu_seqlens=cu_seqlens
    )
    return out[None], initial_state


def gather_on_cpu(pool, slots, resumes):
    return pool[slots].where(resumes[:, None, None, None], 0)


def scatter_on_cpu(pool, states, slots):
    pool[slots] = states
