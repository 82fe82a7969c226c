"""Drives one GDN layer through vLLM's own metadata builder, a batch at a time."""

import itertools
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from vllm.config import set_current_vllm_config
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

from ebbtide import recurrent_delta_rule

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Row:
    request: int
    tokens: int
    accepts: int | None = None  # makes it a verify row


@dataclass
class History:
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    accepted: int = 1


class ToyEngine:
    def __init__(self, config, layer, requests=6):
        self.config, self.layer, self.columns = config, layer, layer.num_spec + 1
        self.histories = [History() for _ in range(requests)]
        with set_current_vllm_config(config):
            spec = layer.get_kv_cache_config(config).spec
            self.builder = GDNAttentionMetadataBuilder(spec, [layer.prefix], config, DEVICE)
        pages = (requests * self.columns + 1, 1, 1, spec.page_size_bytes)
        layer.bind_kv_cache(torch.full(pages, -1, dtype=torch.int8, device=DEVICE))  # all NaN

    def metadata(self, rows, padding=0):
        def ints(values, pad=0, device=DEVICE):
            return torch.tensor([*values, *[pad] * padding], dtype=torch.int32, device=device)

        starts = [0, *itertools.accumulate(row.tokens for row in rows)]
        lengths = [len(self.histories[row.request].inputs) + row.tokens for row in rows]
        slots = [[1 + row.request * self.columns + i for i in range(self.columns)] for row in rows]
        prefilling = [not self.histories[row.request].inputs for row in rows]
        common = CommonAttentionMetadata(
            query_start_loc=ints(starts, starts[-1]),
            query_start_loc_cpu=ints(starts, starts[-1], "cpu"),
            seq_lens=ints(lengths),
            seq_lens_cpu_upper_bound=ints(lengths, 0, "cpu"),
            num_reqs=len(rows) + padding,
            num_actual_tokens=starts[-1] + padding * self.columns,
            max_query_len=max(row.tokens for row in rows),
            max_seq_len=max(lengths),
            block_table_tensor=ints(slots, [0] * self.columns),
            slot_mapping=None,
            is_prefilling=ints(prefilling, 0, "cpu").bool(),
        )
        accepted = ints((self.histories[row.request].accepted for row in rows), 1)
        drafts = ints((row.tokens - 1 if row.accepts else -1 for row in rows), -1, "cpu")
        return self.builder.build(0, common, accepted, drafts)

    def run(self, rows, padding=0):
        batch = self.metadata(rows, padding)
        shape = (batch.num_actual_tokens, self.layer.hidden_size)
        hidden = torch.randn(shape, device=DEVICE).to(self.config.model_config.dtype)
        by_layer = {self.layer.prefix: batch}
        with torch.no_grad(), set_forward_context(by_layer, self.config):
            output = self.layer.forward_cuda(hidden)
            assert get_forward_context().attn_metadata is by_layer

        start = 0
        for row in rows:
            history, kept = self.histories[row.request], row.accepts or row.tokens
            history.inputs += hidden[start : start + kept]
            history.outputs += output[start : start + kept]
            history.accepted = row.accepts or 1
            start += row.tokens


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
        key_heads = layer.heads["key_heads"]
        q, k, v = heads.tensor_split([key_heads, 2 * key_heads], 1)
        out[start:end] = recurrent_delta_rule(
            *(q, k, v, a[start:end], b[start:end], state[slot][None]),
            A_log=layer.A_log,
            dt_bias=layer.dt_bias,
        )


def norm_on_cpu(x, z, weight, out, eps, heads, head_dim, norm_first, activation, scale):
    normed = F.rms_norm(x.unflatten(1, (heads, head_dim)), (head_dim,), weight, eps)
    out.copy_(normed.flatten(1) * F.silu(z) / (1 if scale is None else scale))
