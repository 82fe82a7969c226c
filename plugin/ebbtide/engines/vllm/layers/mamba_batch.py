"""Splits a Mamba-2 batch into its decode and verify rows, which come first, and the prefills."""

from dataclasses import replace
from typing import NamedTuple

from ebbtide.engines.vllm.api import Mamba2AttentionMetadata
from ebbtide.ops.batch import NO_PROMPTS, NO_STEPS, PromptRows, StepRows

SPLIT = "ebbtide_split"  # the attribute of metadata that has been split


class Split(NamedTuple):
    steps: StepRows  # with the first of each row's slots
    prompts: PromptRows


def split_batch(batch: Mamba2AttentionMetadata) -> Split:
    """The result is kept on the metadata, which a cache group's layers share for one step."""
    if not hasattr(batch, SPLIT):
        setattr(batch, SPLIT, Split(_steps(batch), _prompts(batch)))
    split: Split = getattr(batch, SPLIT)
    return split


def only_steps(batch: Mamba2AttentionMetadata) -> Mamba2AttentionMetadata:
    return replace(batch, num_prefills=0, num_prefill_tokens=0)


def only_prompts(batch: Mamba2AttentionMetadata) -> Mamba2AttentionMetadata:
    return replace(batch, num_decodes=0, num_decode_tokens=0)


def _steps(batch: Mamba2AttentionMetadata) -> StepRows:
    if not batch.num_decodes:
        return NO_STEPS
    tokens, slots = batch.num_decode_tokens, batch.state_indices_tensor_d[:, 0]
    if batch.query_start_loc_d is None:  # a token each, but a graph pads tokens and rows separately
        slots = slots[:tokens]
        tokens = len(slots)
    return StepRows(tokens, slots, batch.query_start_loc_d, batch.num_accepted_tokens)


def _prompts(batch: Mamba2AttentionMetadata) -> PromptRows:
    if not batch.num_prefills:
        return NO_PROMPTS
    checkpoint = batch.checkpoint_meta
    return PromptRows(
        batch.num_prefill_tokens,
        slots=batch.state_indices_tensor_p,
        cu_seqlens=batch.query_start_loc_p,
        has_initial_state=batch.has_initial_states_p,
        checkpoint_offsets=checkpoint.checkpoint_offsets if checkpoint else None,
        checkpoint_slots=checkpoint.state_indices if checkpoint else None,
    )
