"""vLLM's GDN metadata, made with less host work for a batch that has only steps.

vLLM's builder takes some 20 launches for such a batch, mostly for inputs of its own kernels. Ours
fills only what our steps read, in the same buffers, so a CUDA graph can replay after either.
"""

import numpy as np
from torch import Tensor

from ebbtide.engines.vllm.api import (
    CommonAttentionMetadata,
    GDNAttentionBackend,
    GDNAttentionMetadata,
    GDNAttentionMetadataBuilder,
)


class StepMetadataBuilder(GDNAttentionMetadataBuilder):
    """For vLLM's V2 runner, which pads a batch with null slots and empty rows."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        # vLLM sets these up for its own class alone. With them, one build serves all cache groups.
        self.supports_update_block_table = True
        self.mamba_aligned_state_indices = None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> GDNAttentionMetadata:
        common, accepted = common_attn_metadata, num_accepted_tokens
        drafts, slots = num_decode_draft_tokens_cpu, self._slots(common)
        steps = None
        if slots is not None and not self.use_spec_decode:
            steps = self._decodes(common, slots)
        elif slots is not None and accepted is not None and drafts is not None:
            steps = self._verifies(common, slots, accepted, drafts)
        return steps or super().build(common_prefix_len, common, accepted, drafts, fast_build)

    def _slots(self, common: CommonAttentionMetadata) -> Tensor | None:
        if self.vllm_config.cache_config.enable_prefix_caching:
            return self.mamba_aligned_state_indices
        return common.block_table_tensor

    def _decodes(
        self, common: CommonAttentionMetadata, slots: Tensor
    ) -> GDNAttentionMetadata | None:
        rows, tokens, prefilling = common.num_reqs, common.num_actual_tokens, common.is_prefilling
        if common.max_query_len > 1 or prefilling is None or prefilling.numpy().any():
            return None
        if not self._stage_decode(0, rows, 0):
            return None
        batch = _counted(tokens, decodes=(rows, tokens))
        staged = self.non_spec_state_indices_tensor[:rows]
        batch.non_spec_state_indices_tensor = staged.copy_(slots[:rows, 0])
        return batch

    def _verifies(
        self, common: CommonAttentionMetadata, slots: Tensor, accepted: Tensor, drafts: Tensor
    ) -> GDNAttentionMetadata | None:
        rows, starts = common.num_reqs, common.query_start_loc_cpu.numpy()
        is_verify = drafts >= 0
        mask = is_verify.numpy()
        live, tokens = int(np.count_nonzero(mask)), int(starts[-1])
        if not live or not mask[:live].all() or starts[live] != tokens:
            return None
        if not self._stage_spec_decode(0, 0, live, tokens):
            return None
        batch = _counted(common.num_actual_tokens, verifies=(live, tokens))
        batch.spec_sequence_masks_cpu = is_verify
        staged = self.spec_state_indices_tensor[:rows]
        batch.spec_state_indices_tensor = staged.copy_(slots[:rows, : staged.shape[1]])
        staged = self.spec_query_start_loc[: rows + 1]
        batch.spec_query_start_loc = staged.copy_(common.query_start_loc[: rows + 1])
        batch.num_accepted_tokens = self.num_accepted_tokens[:rows].copy_(accepted[:rows])
        return batch


def _counted(
    padded_tokens: int, decodes: tuple[int, int] = (0, 0), verifies: tuple[int, int] = (0, 0)
) -> GDNAttentionMetadata:
    """From the rows and tokens of each kind."""
    return GDNAttentionMetadata(
        num_prefills=0,
        num_prefill_tokens=0,
        num_decodes=decodes[0],
        num_decode_tokens=decodes[1],
        num_spec_decodes=verifies[0],
        num_spec_decode_tokens=verifies[1],
        num_actual_tokens=padded_tokens,
    )


class StepBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[StepMetadataBuilder]:
        return StepMetadataBuilder
