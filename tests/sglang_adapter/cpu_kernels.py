"""SGLang's GPU kernels that a step needs, in PyTorch.

Triton's interpreter would take most of a run's time. Any kernel that isn't here still runs in it.
"""

import itertools

import torch
import torch.nn.functional as F
from cpu_graphs import kernel
from sglang.kernels.ops.mamba import mamba_state_scatter_triton as scatter
from sglang.kernels.ops.mamba.triton_ops import mamba_ssm
from sglang.srt.layers.attention import hybrid_linear_attn_backend as hybrid
from sglang.srt.layers.attention.mamba import mamba
from sglang.srt.mem_cache import allocation
from sglang.srt.models import qwen3_5
from sglang.srt.speculative import eagle_utils, ngram_worker

from ebbtide.ops.ssu import selective_state_update
from ebbtide.reference.mamba_prefill import prefill_mamba


@kernel
def track_all_layers(histories, states, slots, mask, targets, size, check_freed_slots=False):
    chosen = mask[:size].nonzero()[:, 0]
    for pool in (histories, states):
        pool[:, targets[chosen]] = pool[:, slots[chosen]]


def track_one_layer(histories, states, *args, **kwargs):
    track_all_layers(histories[None], states[None], *args, **kwargs)


def split_projections(qkvz, ba, key_heads, value_heads, key_dim, value_dim):
    qkv, z = qkvz.tensor_split([-value_heads * value_dim], 1)
    return qkv, z.unflatten(1, (value_heads, value_dim)), *ba.chunk(2, 1)


def _convolve(x, history, weight, bias):
    """`x` is `[channels, tokens]`. Advances `history` in place."""
    joined = torch.cat([history, x], 1)
    history.copy_(joined[:, -history.shape[1] :])
    return F.silu((joined.unfold(1, weight.shape[1], 1) * weight[:, None]).sum(2) + bias[:, None])


def convolve_prompts(
    x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **unused
):
    pieces, outputs = x.split(query_start_loc.diff().tolist(), 1), []
    for piece, slot, continues in zip(pieces, cache_indices, has_initial_state, strict=True):
        if not continues:
            conv_states[slot] = 0
        outputs.append(_convolve(piece, conv_states[slot], weight, bias))
    return torch.cat(outputs, 1).T.contiguous().T


@kernel
def convolve_decodes(x, conv_states, weight, bias, activation, conv_state_indices):
    out = torch.zeros_like(x)
    for n, slot in enumerate(conv_state_indices.tolist()):
        if slot >= 0:
            out[n] = _convolve(x[n, :, None], conv_states[slot], weight, bias)[:, 0]
    return out


def scan_prompts(
    x, dt, A, B, C, *, chunk_size, D, dt_bias, cu_seqlens, initial_states, out, **options
):
    """Gives the states before each chunk of the batch, after each prompt, and at the tracks."""
    dt = F.softplus(dt[0] + dt_bias)[..., None, None]
    decays, states = (A[:, None, None] * dt).exp(), dt * x[0, ..., None] * B[0, :, :, None]
    for n, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = 0 if initial_states is None else initial_states[n]
        for token in range(start, end):
            state = states[token].add_(decays[token] * state)
    out[0] = (states * C[0, :, :, None]).sum(3) + D[:, None] * x[0]
    before = torch.cat([torch.zeros_like(states[:1]), states])
    ends = options["track_end_locs"]
    tracked = None if ends is None else before[ends][None]
    return before[None, :-1:chunk_size], before[cu_seqlens[1:]], tracked


def update_states(*args, enable_stochastic_rounding=False, cache_philox_rounds=0, **options):
    options = {name: x for name, x in options.items() if x is not None}
    selective_state_update(*args, **options)


def scatter_steps(pool, snapshots, slots, steps, rows=None):
    chosen = ((steps >= 0) & (slots >= 0)).nonzero()[:, 0]
    pool[:, slots[chosen]] = snapshots[:, chosen if rows is None else rows[chosen], steps[chosen]]


def link_chains(mask, lengths, positions, index, next_token, next_sibling, requests, size):
    steps = torch.arange(size)
    positions.copy_((lengths[:, None] + steps).flatten())
    index.copy_(torch.arange(requests * size).view(requests, size))
    next_token.copy_(torch.where(steps + 1 < size, steps + 1, -1))
    next_sibling.fill_(-1)


def assign_locations(rows, table, starts, ends, locations, requests):
    pieces = locations.split((ends - starts).tolist())
    for row, start, piece in zip(rows.tolist(), starts.tolist(), pieces, strict=True):
        table[row, start : start + len(piece)] = piece


def locate_drafts(req_pool_indices, req_to_token, start_offset, draft_token_num, **unused):
    positions = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], positions].flatten().long()


def accept_chains(predicts, accept_index, accept_token_num, candidates, target_predict, **links):
    accepted = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    is_kept = torch.arange(candidates.shape[1]) <= accepted[:, None]
    predicts[: target_predict.numel()] = target_predict.flatten()
    accept_index.copy_(torch.where(is_kept, links["retrieve_index"], -1))
    return predicts, accept_index, accept_token_num.copy_(accepted)


# The op itself refuses the fp32 inputs that these tests use.
MAMBA_PREFILL = torch.ops.ebbtide.prefill_mamba, "default", prefill_mamba
REPLACED = [
    MAMBA_PREFILL,
    (allocation, "assign_req_to_token_pool_func", assign_locations),
    (scatter, "fused_mamba_state_scatter_with_mask", scatter_steps),
    (scatter, "fused_conv_window_scatter_with_mask", scatter_steps),
    (scatter, "_conv_multi_eligible", lambda pairs: False),
    (ngram_worker, "reconstruct_indices_from_tree_mask_func", link_chains),
    (ngram_worker, "assign_extend_cache_locs_func", locate_drafts),
    (ngram_worker, "move_accept_tokens_to_target_kvcache", lambda *args: None),
    (eagle_utils, "verify_tree_greedy_func", accept_chains),
    (hybrid, "track_mamba_states_all_layers", track_all_layers),
    (hybrid, "track_mamba_states_if_needed", track_one_layer),
    (qwen3_5, "fused_qkvzba_split_reshape_cat_contiguous", split_projections),
    (mamba, "causal_conv1d_fn_triton", convolve_prompts),
    (mamba, "causal_conv1d_update_triton", convolve_decodes),
    (mamba, "mamba_chunk_scan_combined", scan_prompts),
    (mamba_ssm, "selective_state_update", update_states),
]
