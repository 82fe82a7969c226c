"""Splits a Mamba-2 batch into its decode and verify rows, which come first, and the prefills."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ebbtide.engines.vllm.api import Mamba2AttentionMetadata

SPLIT = "ebbtide_split"  # the attribute of metadata that has been split


class Steps(NamedTuple):
    tokens: int
    slots: Tensor  # [rows, columns]
    live_slots: Tensor  # the first column
    cu_seqlens: Tensor | None
    num_accepted: Tensor | None


def split_batch(batch: Mamba2AttentionMetadata) -> tuple[Steps, Mamba2AttentionMetadata | None]:
    """Gives the steps of a batch that has some, and metadata for its prefills alone.

    The result is kept on the metadata, which a cache group's layers share for one step.
    """
    if not hasattr(batch, SPLIT):
        prefills = None
        if batch.num_prefills:
            prefills = replace(batch, num_decodes=0, num_decode_tokens=0)
        setattr(batch, SPLIT, (_steps(batch), prefills))
    parts: tuple[Steps, Mamba2AttentionMetadata | None] = getattr(batch, SPLIT)
    return parts


def _steps(batch: Mamba2AttentionMetadata) -> Steps:
    tokens, slots = batch.num_decode_tokens, batch.state_indices_tensor_d
    if batch.query_start_loc_d is None:  # a token each, but a graph pads tokens and rows separately
        slots = slots[:tokens]
        tokens = len(slots)
    return Steps(tokens, slots, slots[:, 0], batch.query_start_loc_d, batch.num_accepted_tokens)
