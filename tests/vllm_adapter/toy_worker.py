"""A worker around vLLM's real model state, state copies and metadata builders, with no model.

Each layer reads an embedding of the tokens, and every output that is kept is compared with the
plain recurrence over the request's whole text. Memory that holds no state is NaN.
"""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import toy_gdn
import toy_kda
import toy_mamba
from engine_configs import KIMI, NEMOTRON, QWEN
from releases import checkpoint_fields, plan_caches
from toy_engine import DEVICE, forward
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import (
    get_conv_copy_spec,
    get_temporal_copy_spec,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ebbtide.engines.vllm import startup
from ebbtide.engines.vllm.state_log import deferral
from ebbtide.engines.vllm.state_log.model_state import DeferringModelState

FAMILIES = {QWEN: toy_gdn, KIMI: toy_kda, NEMOTRON: toy_mamba}
VOCABULARY = 64
TOLERANCE = 4 * torch.finfo(torch.float16).eps  # the log's rounding, in the worst token


def ints(values, dtype=torch.int32):
    return torch.tensor(np.asarray(values), dtype=dtype, device=DEVICE)


class ToyWorker:
    def __init__(self, config, blocks, attention=True):
        self.vllm_config, self.rng = config, random.Random(0)
        torch.manual_seed(0)
        self.family = FAMILIES[config.model_config.model]
        self.layers = [self.family.make_layer(config, f"layers.{n}.mixer") for n in range(2)]
        width = config.model_config.get_hidden_size()
        self.embedding = torch.randn(VOCABULARY, width, device=DEVICE)
        model = torch.nn.Module()
        copies = (get_conv_copy_spec, get_temporal_copy_spec)
        model.get_mamba_state_copy_funcs = lambda kinds: dict.fromkeys(kinds, copies)
        self.state = MambaHybridModelState(config, model, None, DEVICE)
        self.model_runner = SimpleNamespace(
            vllm_config=config,
            model_state=self.state,
            decode_query_len=config.num_speculative_tokens + 1,
            **dict.fromkeys(["adaptive_verification", "pcp_manager", "use_pp"]),
        )
        WorkerWrapperBase.init_device(mock.Mock(vllm_config=config, _worker_extension_cls=None))
        with set_current_vllm_config(config):
            self.plan_cache(blocks, attention)
            self.allocate_cache()
        slots = config.scheduler_config.max_num_seqs
        self.computed = torch.zeros(slots, dtype=torch.int32, device=DEVICE)
        self.requests, self.free_slots = {}, list(range(slots))

    def plan_cache(self, blocks, attention):
        """A group for each recurrent layer, and one for an attention layer that never runs."""
        config = self.vllm_config
        layers = {layer.prefix: layer.get_kv_cache_config(config) for layer in self.layers}
        self.page = layers[self.layers[0].prefix].spec.page_size_bytes
        sizes = {"num_kv_heads": 1, "head_size": 1, "page_size_padded": self.page}
        if attention:
            spec = AttentionSpec(config.cache_config.block_size, dtype=torch.float32, **sizes)
            layers["attention"] = FullAttentionManager.layer_config(spec)
        groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
        reports = [deferral.entry_bytes_or_reason(self)]
        self.plan, *rest = deferral.decide(config, [layers], [blocks * self.page], groups, reports)
        (self.cache,) = plan_caches(config, [layers], *rest)

    def allocate_cache(self):
        config, groups = self.vllm_config, self.cache.kv_cache_groups
        shape = (self.cache.num_blocks, 1, 1, self.page)
        self.pages = torch.full(shape, -1, dtype=torch.int8, device=DEVICE)
        self.attention_groups = [[] for _ in groups]
        startup.tell_layers(config, self.plan)
        for n, layer in enumerate(self.layers):
            layer.bind_kv_cache(self.pages)
            spec = groups[n].kv_cache_specs[layer.prefix]
            group = AttentionGroup(layer.get_attn_backend(), [layer.prefix], spec, n)
            group.create_metadata_builders(config, DEVICE)
            builder = group.get_metadata_builder(0)  # as it is on a GPU
            builder.mamba_aligned_state_indices = None
            builder.supports_update_block_table |= self.family is not toy_mamba
            self.attention_groups[n].append(group)
        width = config.model_config.max_model_len // config.cache_config.block_size
        width += config.num_speculative_tokens
        size = (2, len(groups), config.scheduler_config.max_num_seqs, width)
        self.tables, self.batch_tables = torch.zeros(size, dtype=torch.int32, device=DEVICE)
        if is_deferred := not isinstance(self.plan, str):
            DeferringModelState.adopt(self.state, self.plan)
        tables = [SimpleNamespace(gpu=table) for table in self.tables]
        self.state.initialize_kv_cache(
            self.cache, SimpleNamespace(block_tables=tables, input_block_tables=self.batch_tables)
        )
        self.log = self.layers[0].log.log if is_deferred else None
        for entries in self.log[:-1] if is_deferred else ():
            entries.fill_(torch.nan)

    def remove(self, name):
        self.state.remove_request(name)
        if request := self.requests.pop(name, None):
            self.free_slots.insert(0, request.slot)

    def append_blocks(self, request, blocks):
        for group, own in enumerate(blocks or ()):
            request.blocks[group] += own
            self.tables[group, request.slot, : len(request.blocks[group])] = ints(
                request.blocks[group]
            )

    def update(self, work):
        for name in sorted(work.finished_req_ids | (work.preempted_req_ids or set())):
            self.remove(name)
        for new in work.scheduled_new_reqs:
            self.remove(new.req_id)
            request = self.requests[new.req_id] = SimpleNamespace(
                slot=self.free_slots.pop(),
                text=list(new.prefill_token_ids),
                prompt=len(new.prefill_token_ids),
                host_computed=new.num_computed_tokens,
                blocks=[[] for _ in new.block_ids],
            )
            self.computed[request.slot] = new.num_computed_tokens
            self.state.add_request(request.slot, new)
            self.append_blocks(request, new.block_ids)
        old = work.scheduled_cached_reqs
        for name, computed, blocks in zip(
            old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True
        ):
            self.requests[name].host_computed = computed
            self.append_blocks(self.requests[name], blocks)
        for source, destination in work.kv_cache_block_copies or ():
            self.pages[destination] = self.pages[source]

    def order(self, work):
        """The names of a batch's rows, from vLLM's runner."""
        requests = self.requests.values()
        self.model_runner.req_states = SimpleNamespace(
            req_id_to_index={name: n for n, name in enumerate(self.requests)},
            prefill_len=SimpleNamespace(np=np.array([x.prompt for x in requests])),
            num_computed_prefill_tokens=np.array([x.host_computed for x in requests]),
        )
        return GPUModelRunner.gather_batch_req_state(self.model_runner, work, False)[0].req_ids

    def batch(self, requests, lengths, drafts, padding=0):
        """The fields of vLLM's InputBatch that the model state reads."""
        slots = np.array([request.slot for request in requests])
        computed = np.array([request.host_computed for request in requests], np.int32)
        lengths, drafts = np.array(lengths, np.int32), np.array(drafts, np.int32)
        prefilling = computed < [request.prompt for request in requests]
        starts = np.concatenate([[0], np.pad(lengths, (0, padding)).cumsum()]).astype(np.int32)
        tokens = int(starts[-1])
        return SimpleNamespace(
            num_reqs=len(requests),
            num_reqs_after_padding=len(requests) + padding,
            num_tokens=tokens,
            num_tokens_after_padding=tokens + padding * int(lengths.max()),
            idx_mapping=ints(slots, torch.int64),
            idx_mapping_np=slots,
            num_scheduled_tokens=lengths,
            num_draft_tokens_per_req=drafts,
            num_computed_tokens_np=computed,
            query_start_loc=ints(starts),
            query_start_loc_np=starts,
            seq_lens=F.pad(self.computed[slots] + ints(lengths), (0, padding)),
            seq_lens_cpu_upper_bound=F.pad(torch.from_numpy(computed + lengths), (0, padding)),
            is_prefilling_np=prefilling,
            prefill_runs_as_decode_np=prefilling & (lengths - drafts == 1) & (computed > 0),
            **dict.fromkeys(["max_query_len", "dcp_local_seq_lens", "positions", "prompt_lens"]),
            mamba_prefill_checkpoints=None,
        )

    def prepare(self, batch, dummy=False, for_capture=False):
        config, groups = self.vllm_config, self.cache.kv_cache_groups
        widths = [g.block_table_width(config, config.model_config.max_model_len) for g in groups]
        rows = batch.num_reqs_after_padding
        tables = tuple(t[:rows, :n] for t, n in zip(self.batch_tables, widths, strict=True))
        if not dummy:
            self.batch_tables.zero_()
            self.batch_tables[:, : batch.num_reqs] = self.tables[:, batch.idx_mapping]
            self.state.preprocess_state(batch, tables, self.cache, self.computed)
        padded = batch.num_reqs_after_padding > batch.num_reqs
        mode = CUDAGraphMode.FULL if padded else CUDAGraphMode.NONE
        return self.state.prepare_attn(
            *(batch, mode, tables, [None] * len(tables), self.attention_groups, self.cache),
            for_capture=for_capture,
        )

    def forward(self, batch, tokens, **options):
        by_layer = self.prepare(batch, **options)
        hidden = self.embedding[tokens + [0] * (batch.num_tokens_after_padding - len(tokens))]
        with set_forward_context(by_layer, self.vllm_config):
            return [forward(layer, hidden) for layer in self.layers]

    @torch.no_grad()
    def run_dummy(self, rows, for_capture=False):
        """What an idle data-parallel rank runs, and what graphs are captured on."""
        length = self.vllm_config.num_speculative_tokens + 1
        requests = [SimpleNamespace(slot=n, host_computed=1, prompt=0) for n in range(rows)]
        self.batch_tables.zero_()
        batch = self.batch(requests, [length] * rows, [length - 1] * rows)
        self.forward(batch, [1] * batch.num_tokens, dummy=True, for_capture=for_capture)

    @torch.no_grad()
    def run(self, work, accepts, pad):
        """`accepts` gives, for a number of drafts, how many are accepted."""
        self.update(work)
        scheduled, proposed = work.num_scheduled_tokens, work.scheduled_spec_decode_tokens
        if not scheduled:
            return ModelRunnerOutput(req_ids=[])
        names = self.order(work)
        requests, lengths = [self.requests[n] for n in names], [scheduled[n] for n in names]
        drafts = [len(proposed.get(name, ())) for name in names]
        uniform = len(set(lengths)) == 1 and all(r.host_computed >= r.prompt for r in requests)
        batch = self.batch(
            requests, lengths, drafts, int(pad and uniform and bool(self.free_slots))
        )
        vars(batch).update(checkpoint_fields(work, names))

        rows, starts = [], self.computed[batch.idx_mapping].tolist()
        for request, start, length, count in zip(requests, starts, lengths, drafts, strict=True):
            rows.append(request.text[start : start + length - count] + self.random_text(count))
        outputs = self.forward(batch, [token for row in rows for token in row])

        sampled = []
        for n, (request, start, row) in enumerate(zip(requests, starts, rows, strict=True)):
            accepted = accepts(drafts[n]) if start >= request.prompt else 0
            kept = len(row) - drafts[n] + accepted
            done = start + kept >= request.prompt
            sampled.append(row[1 : 1 + accepted] + self.random_text(1) if done else [])
            request.text += sampled[-1]
            self.computed[request.slot] += kept
            first = batch.query_start_loc_np[n]
            self.check(request.text[: start + kept], [x[first : first + kept] for x in outputs])
        self.state.postprocess_state(
            batch.idx_mapping, ints(list(map(len, sampled))), self.computed
        )
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)

    def check(self, text, outputs):
        for layer, actual in zip(self.layers, outputs, strict=True):
            exact = self.family.exact_outputs(layer, self.embedding[text])[-len(actual) :]
            error = ((actual - exact).norm(dim=1) / exact.norm(dim=1)).max()
            assert error < TOLERANCE, f"a wrong state before token {len(text)}"

    def random_text(self, length):
        return [self.rng.randrange(1, VOCABULARY) for _ in range(length)]
