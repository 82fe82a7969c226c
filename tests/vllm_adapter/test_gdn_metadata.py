"""Our GDN metadata builder, against vLLM's."""

import itertools

import pytest
import torch
import toy_gdn
from engine_configs import make_config, mtp
from toy_engine import DEVICE
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

from ebbtide.engines.vllm.layers.delta_batch import split_batch, stepped_rows
from ebbtide.engines.vllm.layers.gdn_metadata import StepMetadataBuilder

pytestmark = pytest.mark.usefixtures("single_rank")

GRAPH_TOKENS = 16
STAGED = "non_spec_state_indices_tensor spec_state_indices_tensor spec_query_start_loc"
# Whether there are drafts; each row's tokens, negative for a prompt; and whether we build it.
BATCHES = [
    (False, [1], True),
    (False, [1, 1, 1, 0], True),
    (False, [1, 1, -1], False),
    (False, [1, -9], False),
    (False, [1] * (GRAPH_TOKENS + 1), False),
    (True, [4], True),
    (True, [4, 2, 1], True),
    (True, [4, 4, 0, 0], True),
    (True, [4, -4], False),
    (True, [4, -2, 1], False),
    (True, [-1, -1], False),
    (True, [4] * 5, False),
]


def make_builder(kind, drafts, caching):
    config = make_config(
        attention_backend="ebbtide",
        speculative_config=mtp() if drafts else None,
        enable_prefix_caching=caching,
    )
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.max_cudagraph_capture_size = GRAPH_TOKENS
    config.cache_config.mamba_block_size = 64
    layer = toy_gdn.make_layer(config, "layers.0.mixer")
    with set_current_vllm_config(config):
        builder = kind(layer.get_kv_cache_config(config).spec, [layer.prefix], config, DEVICE)
    for name in (*STAGED.split(), "num_accepted_tokens"):
        getattr(builder, name).fill_(-7)
    return builder


def build(builder, rows):
    """As vLLM's runner does, for this cache group and then for another."""
    rows = torch.tensor(rows, dtype=torch.int32)
    lengths, count = rows.abs(), len(rows)
    starts = torch.tensor([0, *itertools.accumulate(lengths.tolist())], dtype=torch.int32)
    slots = (torch.arange(1, count + 1) * (rows != 0))[:, None].int().to(DEVICE)
    caching = builder.vllm_config.cache_config.enable_prefix_caching
    builder.mamba_aligned_state_indices = slots + 10 * slots.sign() if caching else None
    totals = lengths + 20 * (rows > 0).int()
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(DEVICE),
        query_start_loc_cpu=starts,
        seq_lens=totals.to(DEVICE),
        seq_lens_cpu_upper_bound=totals,
        num_reqs=count,
        num_actual_tokens=int(starts[-1] + (rows == 0).sum() * lengths.max()),
        max_query_len=int(lengths.max()),
        max_seq_len=int(totals.max()),
        block_table_tensor=slots,
        slot_mapping=None,
        is_prefilling=rows < 0,
    )
    verify = lengths.flip(0).where(rows > 0, 1).clamp(min=1).to(DEVICE), (rows - 1).clamp(min=-1)
    batch = builder.build(0, common, *verify if builder.use_spec_decode else ())
    yield batch
    yield builder.update_block_table(batch, 2 * slots, None)


def what_a_step_reads(builder, batch, rows):
    """Each tensor's values, and which of the buffers for graphs it is in."""
    names = *STAGED.split(), "num_accepted_tokens"
    buffers = {getattr(builder, name).data_ptr(): name for name in names}
    steps, prefills = split_batch(batch)
    fields = [
        (x.tolist(), x.stride(), buffers.get(x.data_ptr())) if torch.is_tensor(x) else x
        for x in (steps.logged_rows if steps else ())
    ]
    counts = {name: value for name, value in vars(batch).items() if type(value) is int}
    counts.pop("uniform_spec_sequence_length", None)  # for vLLM's kernels
    return fields, counts, bool(prefills), stepped_rows(batch, len(rows)).tolist()


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("drafts", [False, True])
def test_steps_read_the_same_values_from_the_same_buffers(drafts, caching):
    stock = make_builder(GDNAttentionMetadataBuilder, drafts, caching)
    ours = make_builder(StepMetadataBuilder, drafts, caching)
    for rows, is_ours in (case[1:] for case in BATCHES if case[0] == drafts):
        for theirs, own in zip(build(stock, rows), build(ours, rows), strict=True):
            assert what_a_step_reads(ours, own, rows) == what_a_step_reads(stock, theirs, rows)
            for_vllms_kernels = own.spec_token_indx, own.non_spec_query_start_loc
            assert all(x is None for x in for_vllms_kernels) == is_ours, rows
