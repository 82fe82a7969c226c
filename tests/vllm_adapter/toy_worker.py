"""A fast stand-in for vLLM's model runner, around its real model state and metadata builders.

Every output that is kept is compared with the plain recurrence over the request's whole text, and
memory that holds no state is NaN. test_toy_worker.py holds this worker against the real runner.
"""

import random
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import numpy_triton
import torch
import torch.nn.functional as F
from releases import checkpoint_fields
from toy_engine import DEVICE, ON_CPU
from toy_model import NAN_BYTE, VOCABULARY, ToyModel
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states import mamba_hybrid
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ebbtide.engines.vllm.state_log import steps

TOLERANCE = 4 * torch.finfo(torch.float16).eps  # the log's rounding, in the worst token
KERNELS = {
    mamba_hybrid: [
        "_fill_num_accepted_kernel",
        "_scatter_num_accepted_kernel",
        "preprocess_mamba_align_fused_kernel",
    ],
    mamba_utils: [
        "get_aligned_state_indices_multi_group_kernel",
        "precopy_mamba_align_fused_kernel",
        "postprocess_mamba_fused_kernel",
    ],
}


def use_numpy_kernels(monkeypatch):
    """Takes the model state's Triton kernels off Triton's interpreter, where there is no GPU."""
    for module, names in KERNELS.items() if ON_CPU else ():
        for name in names:
            monkeypatch.setattr(module, name, numpy_triton.Kernel(getattr(module, name)))


def ints(values, dtype=torch.int32):
    return torch.tensor(np.asarray(values), dtype=dtype, device=DEVICE)


class Step(NamedTuple):
    """A batch's tokens, and for each row, what became of them."""

    tokens: list[int]
    kept: list[int]  # how many of its tokens
    texts: list[list[int]]  # up to the last of those
    sampled: list[list[int]]


class ToyWorker:
    is_last = True

    def __init__(self, config, blocks, attention=True):
        self.vllm_config, self.rng, self.model = config, random.Random(0), ToyModel(config)
        self.state = mamba_hybrid.MambaHybridModelState(config, self.model, None, DEVICE)
        self.model_runner = SimpleNamespace(
            vllm_config=config,
            model_state=self.state,
            is_last_pp_rank=self.is_last,
            decode_query_len=config.num_speculative_tokens + 1,
            **dict.fromkeys(["adaptive_verification", "pcp_manager"]),
            use_pp=config.parallel_config.pipeline_parallel_size > 1,
        )
        # This attaches the patches that a real worker gets as it starts.
        WorkerWrapperBase.init_device(mock.Mock(vllm_config=config, _worker_extension_cls=None))
        self.cache = self.model.plan_cache(self, blocks, attention)
        slots = config.scheduler_config.max_num_seqs
        with set_current_vllm_config(config):
            self.allocate_cache(slots)
        self.log = self.model.poisoned_log()
        self.buffers = InputBuffers(slots, config.scheduler_config.max_num_batched_tokens, DEVICE)
        self.computed = torch.zeros(slots, dtype=torch.int32, device=DEVICE)
        self.requests, self.texts, self.free_slots = {}, {}, list(range(slots))

    @property
    def stages(self):
        return [self]

    def allocate_cache(self, slots):
        config, groups = self.vllm_config, self.cache.kv_cache_groups
        specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
        shape = (self.cache.num_blocks, 1, 1, specs[0].page_size_bytes)
        self.pages = torch.full(shape, NAN_BYTE, dtype=torch.int8, device=DEVICE)
        self.attention_groups = [[] for _ in groups]
        for n, layer in enumerate(self.model.layers):
            layer.bind_kv_cache(self.pages)
            group = AttentionGroup(layer.get_attn_backend(), [layer.prefix], specs[n], n)
            group.create_metadata_builders(config, DEVICE)
            self.model.adjust_builder(group.get_metadata_builder(0))
            self.attention_groups[n].append(group)
        widths = [g.block_table_width(config, config.model_config.max_model_len) for g in groups]
        # Each group has a block table by request slot, and one by row of the batch.
        self.tables = [ints(np.zeros((slots, width))) for width in widths]
        self.batch_tables = [table.clone() for table in self.tables]
        tables = [SimpleNamespace(gpu=table) for table in self.tables]
        self.state.initialize_kv_cache(
            self.cache, SimpleNamespace(block_tables=tables, input_block_tables=self.batch_tables)
        )

    def remove(self, name):
        self.state.remove_request(name)
        if request := self.requests.pop(name, None):
            self.free_slots.append(request.slot)

    def append_blocks(self, request, blocks):
        for group, new in enumerate(blocks or ()):
            request.blocks[group] += new
            own = request.blocks[group]
            self.tables[group][request.slot, : len(own)] = ints(own)

    def update(self, work):
        for name in sorted(work.finished_req_ids | (work.preempted_req_ids or set())):
            self.remove(name)
        for new in work.scheduled_new_reqs:
            self.remove(new.req_id)
            request = self.requests[new.req_id] = SimpleNamespace(
                slot=self.free_slots.pop(),
                text=list(new.prefill_token_ids),
                prompt=len(new.prefill_token_ids),
                longest=new.prompt_len + new.sampling_params.max_tokens,
                host_computed=new.num_computed_tokens,
                blocks=[[] for _ in new.block_ids],
            )
            self.texts[new.req_id] = request.text
            self.computed[request.slot] = new.num_computed_tokens
            self.state.add_request(request.slot, new)
            self.append_blocks(request, new.block_ids)
        old = work.scheduled_cached_reqs
        for name, computed, blocks in zip(
            old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True
        ):
            self.requests[name].host_computed = computed
            self.append_blocks(self.requests[name], blocks)
        self.pages[work.new_block_ids_to_zero or []] = NAN_BYTE  # attention has taken these
        for source, destination in work.kv_cache_block_copies or ():
            self.pages[destination] = self.pages[source]

    def sort_rows(self, work):
        """vLLM's own description of a batch's rows, and their length if a graph can run them."""
        prompts, computed, longest = np.zeros((3, len(self.computed)), np.int32)
        for request in self.requests.values():
            prompts[request.slot], computed[request.slot] = request.prompt, request.host_computed
            longest[request.slot] = request.longest
        self.model_runner.req_states = SimpleNamespace(
            req_id_to_index={name: request.slot for name, request in self.requests.items()},
            prefill_len=SimpleNamespace(np=prompts),
            max_seq_len=longest,
            num_computed_prefill_tokens=np.minimum(computed, prompts),
        )
        return GPUModelRunner.gather_batch_req_state(self.model_runner, work, False)

    def input_batch(self, work, rows, tokens, padding):
        """The fields of vLLM's InputBatch that the model state reads, with `padding` more rows."""
        slots, lengths = rows.idx_mapping_np, rows.num_scheduled_tokens
        computed = np.array([self.requests[name].host_computed for name in rows.req_ids], np.int32)
        starts = np.concatenate([[0], np.pad(lengths, (0, padding)).cumsum()]).astype(np.int32)
        input_ids = self.buffers.input_ids[: len(tokens) + padding * int(lengths.max())]
        input_ids[: len(tokens)] = ints(tokens)
        return SimpleNamespace(
            req_ids=rows.req_ids,
            num_reqs=len(slots),
            num_reqs_after_padding=len(slots) + padding,
            num_tokens=len(tokens),
            num_tokens_after_padding=len(input_ids),
            input_ids=input_ids,
            idx_mapping=ints(slots, torch.int64),
            idx_mapping_np=slots,
            num_scheduled_tokens=lengths,
            num_draft_tokens_per_req=rows.num_draft_tokens_np,
            num_computed_tokens_np=computed,
            query_start_loc=ints(starts),
            query_start_loc_np=starts,
            seq_lens=F.pad(self.computed[slots] + ints(lengths), (0, padding)),
            seq_lens_cpu_upper_bound=F.pad(torch.from_numpy(computed + lengths), (0, padding)),
            is_prefilling_np=rows.is_prefilling_np,
            prefill_len_np=rows.prefill_len_np,
            max_seq_len_np=rows.max_seq_len_np,
            prefill_runs_as_decode_np=rows.prefill_runs_as_decode_np,
            **dict.fromkeys(["max_query_len", "dcp_local_seq_lens", "positions", "prompt_lens"]),
            **checkpoint_fields(work, rows.req_ids),
        )

    def gather_tables(self, requests, rows):
        """As in vLLM, a row keeps whatever an earlier batch left beyond its request's blocks."""
        for group, table in enumerate(self.batch_tables):
            table[len(requests) :] = 0
            for row, request in enumerate(requests):
                table[row, : len(request.blocks[group])] = ints(request.blocks[group])
        return tuple(table[:rows] for table in self.batch_tables)

    def forward(self, batch, tables, in_graph, for_capture=False):
        mode = CUDAGraphMode.FULL if in_graph else CUDAGraphMode.NONE
        by_layer = self.state.prepare_attn(
            *(batch, mode, tables, [None] * len(tables), self.attention_groups, self.cache),
            for_capture=for_capture,
        )
        with set_forward_context(by_layer, self.vllm_config):
            return self.model(batch.input_ids)

    @torch.no_grad()
    def run_dummy(self, rows, in_graph=False):
        """What an idle data-parallel rank runs, and what graphs are captured on."""
        tokens = rows * self.model_runner.decode_query_len
        batch = InputBatch.make_dummy(rows, tokens, self.buffers)
        self.forward(batch, self.gather_tables([], rows), in_graph, for_capture=in_graph)

    @torch.no_grad()
    def run(self, work, accepts, pad):
        """`accepts` gives, for a number of drafts, how many are accepted. With `pad`, a batch that
        a graph can run gets an empty row, if there is room for one."""
        self.update(work)
        if not work.num_scheduled_tokens:
            self.save()
            return ModelRunnerOutput(req_ids=[])
        rows, graph_length = self.sort_rows(work)
        requests = [self.requests[name] for name in rows.req_ids]
        starts = self.computed[rows.idx_mapping_np].tolist()
        known, drafts = [], []
        for name, request, start in zip(rows.req_ids, requests, starts, strict=True):
            count = len(work.scheduled_spec_decode_tokens.get(name, ()))
            known.append(request.text[start : start + work.num_scheduled_tokens[name] - count])
            # The scheduler can pad a prompt's last token with placeholders.
            drafts.append(self.random_text(count) if start >= request.prompt else [0] * count)
        tokens = [token for a, b in zip(known, drafts, strict=True) for token in a + b]
        outputs = self.run_model(work, rows, tokens, pad and graph_length)

        self.step = step = Step(tokens, [], [], [])
        for request, start, own, proposed in zip(requests, starts, known, drafts, strict=True):
            accepted = accepts(len(proposed)) if start >= request.prompt else 0
            end = start + len(own) + accepted
            step.kept.append(end - start)
            step.sampled.append(self.sample(proposed, accepted) if end >= request.prompt else [])
            request.text += step.sampled[-1]
            step.texts.append(request.text[:end])
        self.check_step(step, outputs)
        counts = ints(list(map(len, step.sampled)))
        steps.wrap_sample(lambda runner: (None, counts, None), self.model_runner)
        if not self.vllm_config.speculative_config:
            self.save()
        self.computed[self.batch.idx_mapping] += ints(step.kept)
        self.state.postprocess_state(self.batch.idx_mapping, counts, self.computed)
        if self.vllm_config.speculative_config:
            self.save()
        return ModelRunnerOutput(req_ids=rows.req_ids, sampled_token_ids=step.sampled)

    def run_model(self, work, rows, tokens, pad):
        padding = int(bool(pad and self.free_slots))
        self.batch = batch = self.input_batch(work, rows, tokens, padding)
        requests = [self.requests[name] for name in rows.req_ids]
        tables = self.gather_tables(requests, batch.num_reqs_after_padding)
        self.state.preprocess_state(batch, tables, self.cache, self.computed)
        return self.forward(batch, tables, in_graph=bool(padding))

    def save(self):
        """Keeps each layer's pools as they are when vLLM lets a connector read them."""
        if self.vllm_config.kv_transfer_config:
            self.saved = [[pool.clone() for pool in layer.kv_cache] for layer in self.model.layers]

    def check_step(self, step, outputs):
        for text, kept, first in zip(
            step.texts, step.kept, self.batch.query_start_loc_np, strict=False
        ):
            self.check(text, outputs[first : first + kept])

    def sample(self, drafts, accepted):
        """The accepted drafts, and then a token that isn't the next draft."""
        others = [x for x in range(1, VOCABULARY) if x not in drafts[accepted : accepted + 1]]
        return [*drafts[:accepted], self.rng.choice(others)]

    def check(self, text, outputs):
        exact = self.model.exact_outputs(text)[-len(outputs) :]
        error = ((outputs - exact).norm(dim=2) / exact.norm(dim=2)).max()
        assert error < TOLERANCE, f"a wrong state before token {len(text)}"

    def random_text(self, length):
        return [self.rng.randrange(1, VOCABULARY) for _ in range(length)]
