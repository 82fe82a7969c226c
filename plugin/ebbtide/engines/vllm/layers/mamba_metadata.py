"""vLLM's Mamba-2 metadata, for requests that have no state block for each draft."""

from dataclasses import replace

from ebbtide.engines.vllm.api import (
    Mamba2AttentionBackend,
    Mamba2AttentionMetadata,
    Mamba2AttentionMetadataBuilder,
)


class DeferredMetadataBuilder(Mamba2AttentionMetadataBuilder):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.num_speculative_blocks = 0
        # With one column, as the runner's slots have, vLLM lets CUDA graphs read those in place.
        staged = self.state_indices_tensor_d
        self.state_indices_tensor_d = staged.new_empty(len(staged), 1)
        # Cache groups differ only in their slots, so one build serves all, as it does for GDN.
        self.supports_update_block_table = True

    def update_block_table(
        self, batch: Mamba2AttentionMetadata, *args: object
    ) -> Mamba2AttentionMetadata:
        # With prefix caching, the runner has this group's slots where CUDA graphs read them.
        slots = self.mamba_aligned_state_indices
        if slots is not None and not batch.num_prefills:
            return replace(batch, state_indices_tensor_d=slots)
        return super().update_block_table(batch, *args)


class DeferredBackend(Mamba2AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[DeferredMetadataBuilder]:
        return DeferredMetadataBuilder
