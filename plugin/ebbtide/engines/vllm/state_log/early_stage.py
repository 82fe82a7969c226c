"""Deferred writes in a pipeline stage that doesn't sample.

Such a stage learns what a step accepted only when the step has been through the whole pipeline,
after it has run other batches. So it commits a row's drafts then, and any other row at once.
"""

import numpy as np
import torch
from torch import Tensor

from ebbtide.engines.vllm.api import (
    BlockTables,
    KVCacheConfig,
    NewRequestData,
    async_tensor_h2d,
)
from ebbtide.engines.vllm.state_log.model_state import DeferringModelState
from ebbtide.engines.vllm.state_log.pages import SKIP
from ebbtide.ops.log import commit_log


class EarlyStageModelState(DeferringModelState):
    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, block_tables: BlockTables
    ) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        # vLLM gives a request that has gone the slot -1, which reads the last of these.
        self._row_of_slot = self._device_rows.new_full((self.max_num_reqs + 1,), SKIP)
        self._has_new_rows = False
        self._near_a_boundary: set[str] = set()  # requests whose drafts in flight may end a block

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self._has_new_rows = True

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self._near_a_boundary.discard(req_id)

    @torch.inference_mode()
    def end_forward(self) -> None:
        """Runs before the stage sends its outputs on, and so before a connector can read a page."""
        if not self._step_is_open:
            return
        batch = self._batch
        # A prompt's last token may be padded with drafts, but those are never accepted.
        has_drafts = ~batch.is_prefilling_np & (batch.num_scheduled_tokens > 1)
        rows = self._device_rows[0, : len(has_drafts)]
        if has_drafts.any():
            own = np.where(has_drafts, SKIP, self._sent_rows[0, : len(has_drafts)])
            rows = async_tensor_h2d(own, self.device, torch.int32)
        if self._drafts and self.prefix_caching:
            near = np.flatnonzero(has_drafts & self._may_meet_a_boundary())
            self._near_a_boundary.difference_update(batch.req_ids)
            self._near_a_boundary.update(batch.req_ids[index] for index in near)
        self._commit(rows, self._stepped & ~has_drafts, torch.ones_like(rows))

    def postprocess_state(
        self,
        idx_mapping: Tensor,
        num_sampled: Tensor | int,
        num_computed_tokens: Tensor | None = None,
    ) -> None:
        """vLLM calls this with counts once it has an earlier step's result."""
        if not self._drafts:
            return
        self._postprocess_in_vllm(idx_mapping, num_sampled, num_computed_tokens)
        if not isinstance(num_sampled, Tensor):
            return
        assert num_computed_tokens is not None
        if self._has_new_rows:
            async_tensor_h2d(self._rows.of_slot, out=self._row_of_slot[:-1])
            self._has_new_rows = False
        rows, accepted = self._row_of_slot[idx_mapping], num_sampled.int()
        commit_log(self._log, log_rows=rows, num_accepted=accepted)
        if self._near_a_boundary:
            self._write_boundaries(rows, idx_mapping, accepted, num_computed_tokens[idx_mapping])
