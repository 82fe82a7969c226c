"""Drives one recurrent layer through vLLM's own metadata builder, a batch at a time."""

import itertools
from dataclasses import dataclass, field

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.v1.attention.backend import CommonAttentionMetadata

from ebbtide.engines.common.layers import KDA, MAMBA
from ebbtide.engines.vllm.layers.families import family_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_CPU = DEVICE.type == "cpu"


def forward(layer, hidden):
    """As on a GPU, where the layer tells devices apart. KDA's takes positions, and ignores them."""
    if hasattr(layer, "separate_b_proj"):  # Ling's
        layer(hidden, None, output := torch.empty_like(hidden))
        return output
    if family_of(layer) is KDA:
        return layer(hidden, None)
    return getattr(layer, "forward_cuda", layer)(hidden)


@dataclass
class Row:
    request: int
    tokens: int
    accepts: int | None = None  # makes it a verify row
    forks: tuple[int, int] | None = None  # after how many tokens, and the request that starts there


# Batches, each with its number of padding rows.
DECODE = [
    ([Row(0, 20), Row(1, 3), Row(2, 1)], 0),
    ([Row(0, 1), Row(1, 1), Row(2, 1)], 1),
    ([Row(2, 1), Row(0, 1), Row(3, 70), Row(1, 9)], 0),
    ([Row(3, 1), Row(4, 1)], 0),  # a new request of one token has no state to decode from
    ([Row(n, 1) for n in range(5)], 3),
]
VERIFY = [
    ([Row(0, 20), Row(1, 3), Row(2, 5)], 0),
    ([Row(0, 4, accepts=3), Row(1, 4, accepts=1)], 2),
    ([Row(0, 2, accepts=2), Row(1, 4, accepts=4), Row(2, 1), Row(3, 70)], 0),
    ([Row(1, 4, accepts=2), Row(4, 2), Row(0, 4, accepts=4), Row(5, 9)], 0),  # interleaved rows
    ([Row(2, 1), Row(3, 1)], 0),
    ([Row(0, 1, accepts=1), *(Row(n, 4, accepts=4) for n in range(1, 6))], 1),
]


def forking(drafts):
    """Prompts leave checkpoints, alone and beside steps, and other requests go on from those."""

    def step(request):
        return Row(request, drafts + 1, accepts=drafts or None)

    return [
        ([Row(0, 20, forks=(16, 1))], 0),
        ([step(0), Row(2, 5), Row(1, 70, forks=(64, 3))], 0),
        ([Row(2, 9, forks=(3, 4)), step(3)] if drafts else [step(3), Row(2, 9, forks=(3, 4))], 0),
        ([step(n) for n in range(5)], 0),
    ]


@dataclass
class History:
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    accepted: int = 1


class ToyEngine:
    def __init__(self, config, layer, requests=6):
        self.config, self.layer, self.columns = config, layer, config.num_speculative_tokens + 1
        self.histories = [History() for _ in range(requests)]
        with set_current_vllm_config(config):
            spec = layer.get_kv_cache_config(config).spec
            builder = layer.get_attn_backend().get_builder_cls()
            self.builder = builder(spec, [layer.prefix], config, DEVICE)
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
        verify = {"num_accepted_tokens": accepted, "num_decode_draft_tokens_cpu": drafts}
        batch = self.builder.build(0, common, **verify if self.columns > 1 else {})
        if any(row.forks for row in rows):
            forks = [row.forks or (0, None) for row in rows if not row.accepts]
            offsets = [offset for offset, _ in forks]
            blocks = [1 + request * self.columns if offset else 0 for offset, request in forks]
            checkpoint = MambaPrefillCheckpointMetadata(ints(offsets), ints(blocks), offsets)
            if family_of(self.layer) is MAMBA:  # whose checkpoints leave out the rows that decode
                own = slice(-batch.num_prefills, None)
                batch.checkpoint_meta = MambaPrefillCheckpointMetadata(
                    checkpoint.checkpoint_offsets[own], checkpoint.state_indices[own]
                )
            else:
                batch.checkpoint = checkpoint
        return batch

    def random_inputs(self, tokens):
        model = self.config.model_config
        return torch.randn(tokens, model.get_hidden_size(), device=DEVICE).to(model.dtype)

    def profile(self, tokens):
        """vLLM's first run, which has no metadata."""
        with torch.no_grad(), set_forward_context(None, self.config):
            return forward(self.layer, self.random_inputs(tokens))

    def run(self, rows, padding=0, hidden=None):
        batch = self.metadata(rows, padding)
        if hidden is None:
            hidden = self.random_inputs(sum(row.tokens for row in rows) + padding * self.columns)
        by_layer = {self.layer.prefix: batch}
        with torch.no_grad(), set_forward_context(by_layer, self.config):
            output = forward(self.layer, hidden)
            assert get_forward_context().attn_metadata is by_layer

        start = 0
        for row in rows:
            history, kept = self.histories[row.request], row.accepts or row.tokens
            history.inputs += hidden[start : start + kept]
            history.outputs += output[start : start + kept]
            history.accepted = row.accepts or 1
            if row.forks:
                end = len(history.inputs) - row.tokens + row.forks[0]
                self.histories[row.forks[1]] = History(history.inputs[:end], history.outputs[:end])
            start += row.tokens
        return output

    def worst_error(self, model):
        errors = []
        for history in (history for history in self.histories if history.inputs):
            with torch.no_grad():
                expected = model(torch.stack(history.inputs).float().cpu()[None])[0]
            difference = torch.stack(history.outputs).float().cpu() - expected
            errors += difference.norm(dim=1) / expected.norm(dim=1)
        return torch.stack(errors).max()
