"""vLLM's Mamba-2 metadata, without what only vLLM's own kernels need."""

from dataclasses import replace

from ebbtide.engines.vllm.api import (
    Mamba2AttentionBackend,
    Mamba2AttentionMetadata,
    Mamba2AttentionMetadataBuilder,
)


class PrefillMetadataBuilder(Mamba2AttentionMetadataBuilder):
    """Leaves out the schedules of vLLM's conv and scan, which loops on the host would make."""

    needs_causal_conv1d_metadata = False

    def _build_chunk_metadata_tensors(self, *args: object) -> tuple[None, ...]:
        return None, None, None, None


class DeferredMetadataBuilder(Mamba2AttentionMetadataBuilder):
    """For requests that have no state block for each draft."""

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


class DeferredPrefillMetadataBuilder(DeferredMetadataBuilder, PrefillMetadataBuilder):
    pass


class PrefillBackend(Mamba2AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[PrefillMetadataBuilder]:
        return PrefillMetadataBuilder


class DeferredBackend(Mamba2AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[DeferredMetadataBuilder]:
        return DeferredMetadataBuilder


class DeferredPrefillBackend(Mamba2AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[DeferredPrefillMetadataBuilder]:
        return DeferredPrefillMetadataBuilder


def backend_for(has_one_slot: bool, serves_prefill: bool) -> type[Mamba2AttentionBackend] | None:
    """None where vLLM's own will do. vLLM shares metadata by the class of its builder."""
    if has_one_slot:
        return DeferredPrefillBackend if serves_prefill else DeferredBackend
    return PrefillBackend if serves_prefill else None
