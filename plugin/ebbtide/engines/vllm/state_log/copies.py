"""Keeps vLLM's copies between blocks off the states that the log stands behind."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ebbtide.engines.vllm.api import KVCacheConfig, MambaBase, MambaSpecDecodeGPUContext


class ConvOnlyCopies:
    """Stands in for vLLM's ReplaySSM context, to make vLLM leave recurrent states to us.

    vLLM then moves a checkpoint to a new block unchanged, and copies only the conv history at a
    block boundary.
    """

    def reset_new_slots(self, **_: object) -> None:
        """The log follows the request, whichever block it is in."""


def split_off(
    context: MambaSpecDecodeGPUContext, cache: KVCacheConfig, unlogged: Mapping[str, MambaBase]
) -> MambaSpecDecodeGPUContext | None:
    """Moves these layers' recurrent states into a context of their own, if they have any.

    vLLM copies all of a context's states in one way, and these need its usual way.
    """
    if not unlogged:
        return None
    addresses = context.state_base_addrs
    moves = torch.zeros_like(addresses, dtype=torch.bool)
    for group, group_id in enumerate(context.mamba_group_ids):
        for name in unlogged.keys() & cache.kv_cache_groups[group_id].layer_names:
            own = addresses.new_tensor([pool.data_ptr() for pool in unlogged[name].kv_cache])
            moves |= torch.isin(addresses, own) & (context.state_group_indices == group)
    moves &= context.state_conv_widths <= 0  # conv histories are copied alike in both ways
    if not moves.any():
        return None
    split = replace(
        context,
        num_states=int(moves.sum()),
        state_base_addrs=addresses[moves],
        state_block_strides=context.state_block_strides[moves],
        state_conv_widths=context.state_conv_widths[moves],
        state_elem_sizes=context.state_elem_sizes[moves],
        state_group_indices=context.state_group_indices[moves],
        state_inner_sizes=context.state_inner_sizes[moves],
    )
    context.state_inner_sizes.masked_fill_(moves, 0)
    return split
