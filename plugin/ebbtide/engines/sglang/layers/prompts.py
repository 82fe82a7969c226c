"""Routes a batch of prompts, for the prefill op of any family."""

from __future__ import annotations

from torch import Tensor

from ebbtide.engines.sglang import api


def route_prompts(metadata: api.ForwardMetadata, batch: api.ForwardBatch) -> dict[str, Tensor]:
    each = {
        "slots": metadata.mamba_cache_indices.int(),
        "has_initial_state": batch.extend_prefix_lens > 0,
    }
    if metadata.has_mamba_track_mask:  # the states that the radix cache will keep
        offsets = batch.mamba_track_aligned_lens() * batch.mamba_track_mask
        each["checkpoint_offsets"] = offsets.int()
        each["checkpoint_slots"] = metadata.mamba_track_indices.int()
    requests = len(metadata.query_start_loc) - 1
    routing = {name: values[:requests] for name, values in each.items()}
    return routing | {"cu_seqlens": metadata.query_start_loc}
