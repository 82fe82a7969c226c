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
    BlockTables,
    InputBatch,
    KVCacheConfig,
    MambaHybridModelState,
    NewRequestData,
    async_tensor_h2d,
)
from ebbtide.engines.vllm.layers.served import LayerLog
from ebbtide.engines.vllm.state_log import copies, sharing
from ebbtide.engines.vllm.state_log.pages import SKIP, Pages
from ebbtide.engines.vllm.state_log.plan import LogPlan
from ebbtide.engines.vllm.state_log.rows import LogRows
from ebbtide.ops.log import commit_log

Mask = npt.NDArray[np.bool_]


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
        self._unlogged_copies = None
        if self.prefix_caching:
            unlogged = sharing.unlogged_layers(self.vllm_config)
            self._unlogged_copies = copies.split_off(self._mamba_ctx, kv_cache_config, unlogged)
            self._mamba_ctx.replayssm = copies.ConvOnlyCopies()
        layers = sharing.logged_layers(self.vllm_config)
        self._first_layer = first = next(iter(layers.values()))

        plan = self._plan
        self._log = first.allocate_log(len(layers), plan.rows, plan.capacity, self.device)
        live_columns = self._mamba_state_idx_gpu if self.prefix_caching else None
        self._pages = Pages(layers, self._log, kv_cache_config, block_tables, live_columns)
        self._rows = LogRows(plan.rows, self.max_num_reqs)
        # A row's first step adds an entry, so this also covers every page that is split.
        self._may_have_entries = np.zeros(plan.rows, np.bool_)
        # The log rows of a batch's steps: in their places in the batch, and packed for the kernels.
        self._sent_rows = np.full((2, self.max_num_reqs), SKIP, np.int32)
        self._device_rows = torch.tensor(self._sent_rows, device=self.device)
        arrivals = self._device_rows.new_zeros(self.max_num_reqs * first.heads.key_heads)
        for index, layer in enumerate(layers.values()):
            layer.log = LayerLog(self._log, index, self._device_rows[1], arrivals)
        self._drafts = versions.verified_drafts(self.vllm_config)
        self._step_is_open = False  # from a real batch's preparation to its commit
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
        kv_cache_config: KVCacheConfig,
        num_computed_tokens: Tensor,
    ) -> None:
        """Skips vLLM's state copies unless a row is a prompt, or is near a block boundary.

        vLLM doesn't call this for a dummy batch.
        """
        self._batch, self._computed, self._step_is_open = input_batch, num_computed_tokens, True
        self._vllm_copies = self.prefix_caching and bool(
            (self._may_meet_a_boundary() | input_batch.is_prefilling_np).any()
        )
        if not self._vllm_copies:
            return
        super().preprocess_state(input_batch, block_tables, kv_cache_config, num_computed_tokens)
        if self._unlogged_copies:
            columns = self._mamba_state_idx_gpu, self._mamba_src_col_gpu, self._mamba_src_off_gpu
            requests = input_batch.idx_mapping
            self._unlogged_copies.run_fused_precopy(len(requests), *columns, requests)

    def prepare_attn(
        self, input_batch: InputBatch, *args: object, **kwargs: object
    ) -> dict[str, object]:
        by_layer = super().prepare_attn(input_batch, *args, **kwargs)
        metadata = by_layer.get(self._first_layer.prefix)
        if metadata is None:  # for a drafter, or a profile run
            return by_layer
        rows = np.full_like(self._sent_rows, SKIP)
        if self._step_is_open and input_batch is self._batch:
            self._batch_rows = own = self._rows.of_slot[input_batch.idx_mapping_np]
            self._stepped = stepped = self._first_layer.stepped_rows(metadata, len(own))
            rows[0, : len(own)] = np.where(stepped, own, SKIP)
            rows[1, : stepped.sum()] = own[stepped]
            self._flush(~stepped)  # the prefill kernels know no log
            self._may_have_entries[own[stepped]] = True
        if not np.array_equal(rows, self._sent_rows):
            self._sent_rows = rows
            async_tensor_h2d(rows, out=self._device_rows)
        return by_layer

    def end_step(self, num_sampled: Tensor) -> None:
        """Runs straight after sampling, and so before a connector can read a page."""
        self._commit(self._device_rows[0, : len(num_sampled)], self._stepped, num_sampled.int())

    def postprocess_state(
        self,
        idx_mapping: Tensor,
        num_sampled: Tensor | int,
        num_computed_tokens: Tensor | None = None,
    ) -> None:
        """vLLM notes how many drafts were accepted, and copies conv histories at boundaries."""
        if self._drafts:
            counts = num_computed_tokens if self._vllm_copies else None
            self._postprocess_in_vllm(idx_mapping, num_sampled, counts)

    def _postprocess_in_vllm(
        self, requests: Tensor, num_sampled: Tensor | int, computed: Tensor | None
    ) -> None:
        super().postprocess_state(requests, num_sampled, computed)
        if self._unlogged_copies and computed is not None:
            # vLLM's copy has reset some counts of accepted tokens, but has kept them as they were.
            accepted = self._mamba_ctx.num_accepted_tokens_snapshot.clone()
            self._unlogged_copies.run_fused_postprocess_align(
                len(requests), accepted, self._mamba_state_idx_gpu, computed, requests
            )

    def _commit(self, rows: Tensor, which: Mask, accepted: Tensor) -> None:
        """Ends the step of these rows of the batch, before vLLM has counted their tokens."""
        self._step_is_open = False
        if not which.any():
            return
        commit_log(self._log, log_rows=rows, num_accepted=accepted)
        if self._needs_warm_up or (
            self._vllm_copies and (which & self._may_meet_a_boundary()).any()
        ):
            requests = self._batch.idx_mapping
            accepted = accepted.clamp(min=1)  # a prompt's token is kept, but samples nothing
            self._write_boundaries(rows, requests, accepted, self._computed[requests] + accepted)
            self._needs_warm_up = False
        # A prompt's last token may run as a step. vLLM can cache its state in the middle of a
        # block, and a connector can send it.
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
        self._pages.write_boundaries(rows, requests, accepted, computed, self._mamba_ctx.block_size)

    def _flush(self, which: Mask) -> None:
        which = which & self._may_have_entries[self._batch_rows]
        if which.any():
            rows = np.where(which, self._batch_rows, SKIP)
            self._pages.flush(
                async_tensor_h2d(rows, self.device, torch.int32), self._batch.idx_mapping
            )
            self._may_have_entries[self._batch_rows[which]] = False
