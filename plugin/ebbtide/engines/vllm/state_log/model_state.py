"""The runner's side of deferred writes.

It commits each step to the log, and writes a state out whenever vLLM is about to read a page as the
exact state. docs/design/deferred-writes.md lists the invariants.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ebbtide.engines.vllm import versions
from ebbtide.engines.vllm.api import (
    NULL_BLOCK_ID,
    BlockTables,
    InputBatch,
    KVCacheConfig,
    MambaHybridModelState,
    NewRequestData,
    async_tensor_h2d,
    is_mamba_group,
)
from ebbtide.engines.vllm.layers.families import recurrent_layers
from ebbtide.engines.vllm.layers.served import LayerLog, ServedLayer
from ebbtide.engines.vllm.state_log.plan import LogPlan
from ebbtide.engines.vllm.state_log.rows import LogRows
from ebbtide.ops.log import commit_log, export_states, flush_log

SKIP = -1
Mask = npt.NDArray[np.bool_]


class _ConvOnlyCopies:
    """Stands in for vLLM's ReplaySSM context, to make vLLM leave recurrent states to us.

    vLLM then moves a checkpoint to a new block unchanged, and copies only the conv history at a
    block boundary.
    """

    def reset_new_slots(self, **_: object) -> None:
        """The log follows the request, whichever block it is in."""


class DeferringModelState(MambaHybridModelState):
    _plan: LogPlan
    _batch: InputBatch  # the last that wasn't a dummy

    @classmethod
    def adopt(cls, state: object, plan: LogPlan) -> None:
        """Changes the class in place, since the runner shares the object before any plan exists."""
        own = type(state)  # a model's subclass keeps its methods, behind ours
        state.__class__ = cls if issubclass(cls, own) else type(cls.__name__, (cls, own), {})
        assert isinstance(state, cls)
        state._plan = plan

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, block_tables: BlockTables
    ) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        if self.prefix_caching:
            self._mamba_ctx.replayssm = _ConvOnlyCopies()
        layers = recurrent_layers(self.vllm_config)
        groups = {i: g for i, g in enumerate(kv_cache_config.kv_cache_groups) if is_mamba_group(g)}
        group_of = {
            name: n for n, group in enumerate(groups.values()) for name in group.layer_names
        }
        self._layers = [layer for layer in layers.values() if isinstance(layer, ServedLayer)]
        self._group_ids = list(groups)
        self._group_of_layer = torch.tensor([group_of[name] for name in layers], device=self.device)
        self._request_tables = [block_tables.block_tables[i].gpu for i in groups]

        plan, first = self._plan, self._layers[0]
        self._log = first.allocate_log(len(layers), plan.rows, plan.capacity, self.device)
        self._rows = LogRows(plan.rows, self.max_num_reqs)
        self._may_have_entries = np.zeros(plan.rows, np.bool_)
        # Log rows of the whole batch, and of its steps. CUDA graphs read the second.
        self._sent_rows = np.full((2, self.max_num_reqs), SKIP, np.int32)
        self._device_rows = torch.tensor(self._sent_rows, device=self.device)
        arrivals = self._device_rows.new_zeros(self.max_num_reqs * first.heads.key_heads)
        for index, layer in enumerate(self._layers):
            layer.log = LayerLog(self._log, index, self._device_rows[1], arrivals)
        self._drafts = versions.verified_drafts(self.vllm_config)
        self._has_batch = False
        self._vllm_copies = False
        # CUDA loads a kernel at its first launch. Those for boundaries write nothing unless a
        # block has just ended, so they also run at the first commit, which is in vLLM's warm-up.
        self._needs_warm_up = self.prefix_caching

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if not self._rows.add(new_req_data.req_id, req_index):
            row = int(self._rows.of_slot[req_index])
            if self._may_have_entries[row]:
                self._log.clear(row)
                self._may_have_entries[row] = False

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self._rows.remove(req_id)

    def preprocess_state(
        self,
        input_batch: InputBatch,
        block_tables: Sequence[Tensor],
        *args: object,
        **kwargs: object,
    ) -> None:
        """Skips vLLM's state copies unless a row is a prompt, or is near a block boundary.

        vLLM doesn't call this for a dummy batch.
        """
        self._batch, self._batch_tables, self._has_batch = input_batch, block_tables, True
        self._vllm_copies = self.prefix_caching and bool(
            (self._may_meet_a_boundary() | input_batch.is_prefilling_np).any()
        )
        if self._vllm_copies:
            super().preprocess_state(input_batch, block_tables, *args, **kwargs)

    def prepare_attn(
        self, input_batch: InputBatch, *args: object, **kwargs: object
    ) -> dict[str, object]:
        by_layer = super().prepare_attn(input_batch, *args, **kwargs)
        metadata = by_layer.get(self._layers[0].prefix)
        if metadata is None:  # for a drafter, or a profile run
            return by_layer
        rows = np.full_like(self._sent_rows, SKIP)
        if self._has_batch and input_batch is self._batch:
            self._batch_rows = own = self._rows.of_slot[input_batch.idx_mapping_np]
            stepped = self._layers[0].stepped_rows(metadata, len(own))
            rows[0, : len(own)], rows[1, : stepped.sum()] = own, own[stepped]
            self._flush(~stepped)  # the prefill kernels know no log
            self._may_have_entries[own[stepped]] = True
        if not np.array_equal(rows, self._sent_rows):
            self._sent_rows = rows
            async_tensor_h2d(rows, out=self._device_rows)
        return by_layer

    def postprocess_state(
        self, idx_mapping: Tensor, num_sampled: Tensor, num_computed_tokens: Tensor | None
    ) -> None:
        assert num_computed_tokens is not None
        counts = num_computed_tokens if self._vllm_copies else None
        super().postprocess_state(idx_mapping, num_sampled, counts)
        logged = self._may_have_entries[self._batch_rows]
        if not logged.any():
            return
        rows, accepted = self._device_rows[0, : len(idx_mapping)], num_sampled.int()
        commit_log(self._log, log_rows=rows, num_accepted=accepted)
        if self._needs_warm_up or (
            self._vllm_copies and (logged & self._may_meet_a_boundary()).any()
        ):
            self._write_boundaries(rows, idx_mapping, accepted, num_computed_tokens[idx_mapping])
            self._needs_warm_up = False
        if self._vllm_copies:
            # A prompt's last tokens may run as a step, and vLLM can cache its state mid-block.
            self._flush(self._batch.is_prefilling_np)

    def _may_meet_a_boundary(self) -> Mask:
        """Which requests may end a block in this step, or have moved to a new one since the last.

        The host's token counts include the drafts of steps in flight, which may yet be rejected.
        """
        batch, config, block = self._batch, self.vllm_config, self._mamba_ctx.block_size
        drafts, computed = self._drafts, batch.num_computed_tokens_np
        earliest = computed - drafts * config.max_concurrent_batches - 1
        latest = computed + np.maximum(batch.num_scheduled_tokens, drafts)
        return latest // block > np.maximum(earliest, 0) // block

    def _write_boundaries(
        self, rows: Tensor, requests: Tensor, accepted: Tensor, computed: Tensor
    ) -> None:
        """A block whose last token was just accepted gets the state after that token."""
        block = self._mamba_ctx.block_size
        past, column = computed % block, computed // block - 1
        ended = torch.stack([table[requests, column] for table in self._request_tables])
        ended = ended.masked_fill_(past >= accepted.clamp(min=1), SKIP)[self._group_of_layer]
        states, slots, rounding = self._pools(), self._live_slots(), self._layers[0].rounding()
        export_states(
            self._log,
            states=states,
            slots=slots,
            destinations=ended,
            rewind=past,
            log_rows=rows,
            null_slot=NULL_BLOCK_ID,
            **rounding,
        )
        # Where the block that ended is the live one, its page must be exact too, so the log is
        # flushed. That happens only at the step's last token.
        self._write_back(rows.masked_fill(ended[0] != slots[0], SKIP), states, slots)

    def _flush(self, which: Mask) -> None:
        which = which & self._may_have_entries[self._batch_rows]
        if which.any():
            rows = async_tensor_h2d(
                np.where(which, self._batch_rows, SKIP), self.device, torch.int32
            )
            self._write_back(rows, self._pools(), self._live_slots())
            self._may_have_entries[self._batch_rows[which]] = False

    def _write_back(self, rows: Tensor, states: list[Tensor], slots: Tensor) -> None:
        rounding = self._layers[0].rounding()
        flush_log(
            self._log,
            states=states,
            slots=slots,
            log_rows=rows,
            null_slot=NULL_BLOCK_ID,
            **rounding,
        )

    def _pools(self) -> list[Tensor]:
        """Looked up each time, since vLLM replaces a layer's pools while it sizes its cache."""
        return [layer.kv_cache[1] for layer in self._layers]

    def _live_slots(self) -> Tensor:
        """The slot of each request's state in the current batch, as `[layers, requests]`."""
        count = len(self._batch_rows)
        if self.prefix_caching:
            aligned = self._mamba_ctx.compute_aligned_state_indices(self._batch.seq_lens, count)
            slots = aligned[:, :, 0]
        else:
            slots = torch.stack([self._batch_tables[i][:count, 0] for i in self._group_ids])
        return slots[self._group_of_layer]
