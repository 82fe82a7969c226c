"""Keeps FlashAttention-3's workspace within the memory that vLLM leaves free.

It splits the keys as if the longest query were alone in the batch, and then allocates an fp32
output for each split of every token. Many short queries thus take gigabytes that vLLM hasn't
measured. The scratch of vLLM's own prefill kernels can cover that, but ours is too small to.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.selection import is_selected

IS_VERSION_3 = "ebbtide_is_version_3"  # an attribute of a builder
OWN_CHOICE = 0  # As a number of splits, it leaves the choice to FlashAttention-3.
FULL_BATCH_SPLITS = 2  # Their workspace is about as large as a layer's other activations.
# FlashAttention-3 doesn't split a query whose tiles fill this share of the GPU. For any other, it
# takes the splits that fill the GPU once, or up to this many to fill its last wave.
FILLED_SHARE, MOST_SPLITS_FOR_WAVES = 0.8, 9


def wrap_build(
    stock: Callable[..., api.FlashAttentionMetadata],
    builder: api.FlashAttentionMetadataBuilder,
    *args: object,
    **kwargs: object,
) -> api.FlashAttentionMetadata:
    """vLLM has its own limit for the batches that fit its CUDA graphs."""
    # Only version 3 starts with a schedule. The first batch drops it if the layers' windows differ.
    is_version_3 = getattr(builder, IS_VERSION_3, builder.aot_schedule)
    setattr(builder, IS_VERSION_3, is_version_3)
    batch = stock(builder, *args, **kwargs)
    is_unlimited = is_version_3 and batch.max_num_splits == OWN_CHOICE
    if is_unlimited and is_selected(builder.vllm_config):
        batch.max_num_splits = split_limit(builder, batch.num_actual_tokens, batch.max_query_len)
        if batch.max_num_splits != OWN_CHOICE:
            batch.scheduler_metadata = None  # It was for the kernel's own choice.
    return batch


def split_limit(builder: api.FlashAttentionMetadataBuilder, tokens: int, longest_query: int) -> int:
    """A limit also makes the kernel split, so there is one only where its choice might not fit."""
    rows = max(longest_query, 1) * builder.num_heads_q // builder.num_heads_kv
    tiles = builder.num_heads_kv * math.ceil(rows / (192 if builder.headdim <= 96 else 128))
    multiprocessors = torch.cuda.get_device_properties(builder.device).multi_processor_count
    if tiles >= FILLED_SHARE * multiprocessors:
        return OWN_CHOICE
    most_chosen = max(multiprocessors // tiles, MOST_SPLITS_FOR_WAVES)
    room = FULL_BATCH_SPLITS * builder.vllm_config.scheduler_config.max_num_batched_tokens
    return OWN_CHOICE if most_chosen * tokens <= room else max(room // tokens, 1)
