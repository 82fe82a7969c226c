"""A Mamba-2 layer with random weights, its plain recurrence, and a stand-in for vLLM's scan."""

import itertools

import torch
import torch.nn.functional as F
from engine_configs import make_mamba
from toy_engine import DEVICE

from ebbtide.engines.vllm.layers.mamba import EbbtideMambaMixer2


def make_layer(config, prefix):
    """It has no norm and no all-reduce, so one tensor-parallel rank can run alone."""
    with DEVICE:
        layer = make_mamba(EbbtideMambaMixer2, config, prefix, use_rms_norm=False)
    layer.out_proj.reduce_results = False
    for weight in layer.parameters():
        weight.data.normal_(std=weight.shape[-1] ** -0.5)
    layer.A.data.uniform_(-0.03, -0.01)  # a long memory
    for linear in (layer.in_proj, layer.out_proj):
        linear.quant_method.process_weights_after_loading(linear)
    return layer


def recur(state, x, dt, A, B, C, D, dt_bias):
    """Every token's output, and the last state."""
    x, B, C, dt = x.float(), B.float(), C.float(), F.softplus(dt.float() + dt_bias)
    B, C = (part.repeat_interleave(len(A) // part.shape[1], 1) for part in (B, C))
    elapsed = (dt * A).double().cumsum(0).T
    decays = (elapsed[:, :, None] - elapsed[:, None]).exp().tril().float()
    from_start, updates = elapsed.exp().float(), x * dt[:, :, None]
    outputs = torch.einsum("thn,shn,hts,shp->thp", C, B, decays, updates)
    outputs += torch.einsum("thn,hpn,ht->thp", C, state, from_start) + x * D[:, None]
    added = torch.einsum("shn,hs,shp->hpn", B, decays[:, -1], updates)
    return outputs, state * from_start[:, -1, None, None] + added


def exact_outputs(layer, hidden):
    heads, dim, dstate = layer.tped_dt_size, layer.head_dim, layer.ssm_state_size
    z, channels, dt = layer.in_proj(hidden)[0].tensor_split([heads * dim, -heads], 1)
    windows = F.pad(channels.T, (3, 0)).unfold(1, 4, 1)
    mixed = F.silu((windows * layer.conv1d.weight).sum(2).T + layer.conv1d.bias)
    x = mixed[:, : heads * dim].unflatten(1, (heads, dim))
    B, C = mixed[:, heads * dim :].unflatten(1, (2, -1, dstate)).unbind(1)
    outputs, _ = recur(
        x.new_zeros(heads, dim, dstate), x, dt, layer.A, B, C, layer.D, layer.dt_bias
    )
    return layer.out_proj(outputs.flatten(1) * F.silu(z))[0]


def scan_on_cpu(x, dt, A, B, C, *, out, D, dt_bias, seq_idx, initial_states, **options):
    """Stands in for vLLM's GPU-only scan, and follows the same chunks."""
    assert options["cu_seqlens"][-1] == options["cu_chunk_seqlens"][-1] == len(x)
    if initial_states is None:
        initial_states = x.new_zeros(len(options["cu_seqlens"]) - 1, *x.shape[1:], B.shape[2])
    states, chunks = list(initial_states.float()), []
    bounds = itertools.pairwise(options["cu_chunk_seqlens"].tolist())
    for row, tokens in zip(seq_idx.tolist(), itertools.starmap(slice, bounds), strict=True):
        out[tokens], states[row] = recur(
            states[row], x[tokens], dt[tokens], A, B[tokens], C[tokens], D, dt_bias
        )
        chunks.append(states[row])
    if options["return_intermediate_states"]:
        return torch.stack(chunks).to(options["state_dtype"])
    finals = torch.stack(states).to(options["state_dtype"])
    options["final_states_out"][options["final_state_indices"]] = finals
