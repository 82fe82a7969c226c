"""Splits a batch of GDN's metadata, which KDA shares, into its steps and its prefills."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from ebbtide.engines.vllm.api import (
    GDNAttentionMetadata,
    MambaPrefillCheckpointMetadata,
    compute_causal_conv1d_metadata,
)
from ebbtide.ops.batch import PromptRows, StepRows

SPLIT = "ebbtide_split"  # the attribute of metadata that has been split
# A run of tokens, or their indices where the two kinds of row are interleaved.
Tokens = slice | Tensor


@dataclass(frozen=True)
class Steps:
    tokens: Tokens
    rows: StepRows

    @cached_property
    def logged_rows(self) -> StepRows:
        """The rows with one slot each, since the log stands in for the slots of drafts."""
        slots = self.rows.slots
        return (
            self.rows._replace(slots=slots[:, 0])
            if slots is not None and slots.ndim == 2
            else self.rows
        )


@dataclass(frozen=True)
class Prefills:
    tokens: Tokens
    metadata: GDNAttentionMetadata  # of these rows as a batch of their own
    decodes: int = 0  # earlier rows that the metadata's conv schedule still counts

    @property
    def are_scattered(self) -> bool:
        """Whether these tokens lie among the steps' tokens, and not all after them."""
        return isinstance(self.tokens, Tensor)

    @cached_property
    def rows(self) -> PromptRows:
        batch, checkpoint = self.metadata, self.metadata.checkpoint
        return PromptRows(
            batch.num_actual_tokens,
            slots=batch.non_spec_state_indices_tensor,
            cu_seqlens=batch.non_spec_query_start_loc,
            has_initial_state=batch.has_initial_state,
            checkpoint_offsets=checkpoint.checkpoint_offsets if checkpoint else None,
            checkpoint_slots=checkpoint.state_indices if checkpoint else None,
        )

    @cached_property
    def with_conv_schedule(self) -> GDNAttentionMetadata:
        """The metadata with these rows' own schedule, which is slow to make, for vLLM's conv."""
        return _rescheduled(self.metadata, self.decodes) if self.decodes else self.metadata


def split_batch(batch: GDNAttentionMetadata) -> tuple[Steps | None, Prefills | None]:
    """Splits without a host sync, and with no launch for a batch without prefills.

    The result is kept on the metadata, which a cache group's layers share for one step.
    """
    if not hasattr(batch, SPLIT):
        setattr(batch, SPLIT, _split(batch))
    parts: tuple[Steps | None, Prefills | None] = getattr(batch, SPLIT)
    return parts


def stepped_rows(batch: GDNAttentionMetadata, rows: int) -> npt.NDArray[np.bool_]:
    """Which of the batch's first `rows` rows are among its `Steps`."""
    if batch.num_spec_decodes:
        assert batch.spec_sequence_masks_cpu is not None
        return batch.spec_sequence_masks_cpu.numpy()[:rows]
    return np.arange(rows) < batch.num_decodes


def _split(batch: GDNAttentionMetadata) -> tuple[Steps | None, Prefills | None]:
    if batch.num_prefills == 0:
        return _steps(batch, slice(batch.num_actual_tokens)), None
    if batch.num_decodes + batch.num_spec_decodes == 0:
        # A copy, since a cycle would keep the tensors until Python's next collection.
        return None, Prefills(slice(batch.num_actual_tokens), replace(batch))
    return (_split_verify if batch.num_spec_decodes else _split_decode)(batch)


def _steps(batch: GDNAttentionMetadata, tokens: Tokens) -> Steps | None:
    if batch.num_spec_decodes:
        count = len(tokens) if isinstance(tokens, Tensor) else tokens.stop
        slots, accepted = batch.spec_state_indices_tensor, batch.num_accepted_tokens
        return Steps(tokens, StepRows(count, slots, batch.spec_query_start_loc, accepted.int()))
    if batch.num_decodes:
        # A CUDA graph pads tokens and rows to different counts, so the smaller one holds.
        slots = batch.non_spec_state_indices_tensor[tokens]
        return Steps(slice(len(slots)), StepRows(len(slots), slots))
    return None


def _split_verify(batch: GDNAttentionMetadata) -> tuple[Steps | None, Prefills]:
    """With verify rows present, vLLM counts all others as prefills, in the `non_spec` fields."""
    verified: Tokens = batch.spec_token_indx
    others: Tokens = batch.non_spec_token_indx
    assert batch.spec_sequence_masks_cpu is not None
    if batch.spec_sequence_masks_cpu[: batch.num_spec_decodes].all():
        count = batch.num_spec_decode_tokens
        verified, others = slice(count), slice(count, count + batch.num_prefill_tokens)
    prefills = replace(
        batch,
        num_actual_tokens=batch.num_prefill_tokens,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        spec_sequence_masks=None,
        spec_sequence_masks_cpu=None,
    )
    return _steps(batch, verified), Prefills(others, prefills)


def _split_decode(batch: GDNAttentionMetadata) -> tuple[Steps | None, Prefills]:
    """Decodes come first, a token each. Fields that cover every row lose those rows."""
    decodes = batch.num_decodes
    checkpoint, plan = batch.checkpoint, batch.flashinfer_checkpoint_plan
    prefills = replace(
        batch,
        num_actual_tokens=batch.num_actual_tokens - decodes,
        num_decodes=0,
        num_decode_tokens=0,
        non_spec_query_start_loc=batch.prefill_query_start_loc,
        non_spec_state_indices_tensor=batch.prefill_state_indices,
        has_initial_state=batch.prefill_has_initial_state,
        checkpoint=checkpoint and _without_first_rows(checkpoint, decodes),
        flashinfer_checkpoint_plan=plan and replace(plan, rows=plan.rows[decodes:]),
    )
    tokens = slice(decodes, batch.num_actual_tokens)
    return _steps(batch, slice(decodes)), Prefills(tokens, prefills, decodes)


def _without_first_rows(
    checkpoint: MambaPrefillCheckpointMetadata, count: int
) -> MambaPrefillCheckpointMetadata:
    return replace(
        checkpoint,
        checkpoint_offsets=checkpoint.checkpoint_offsets[count:],
        state_indices=checkpoint.state_indices[count:],
        offsets=checkpoint.offsets and checkpoint.offsets[count:],
        query_lens=checkpoint.query_lens and checkpoint.query_lens[count:],
    )


def _rescheduled(batch: GDNAttentionMetadata, first_row: int) -> GDNAttentionMetadata:
    """Rebuilds the conv's schedule from each row's count of blocks, which is all that it uses."""
    ((block, schedule),) = batch.nums_dict.items()
    lengths = schedule["nums"][first_row:] * block
    starts = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    counts, rows, offsets = compute_causal_conv1d_metadata(starts, device=batch.batch_ptr.device)
    return replace(batch, nums_dict=counts, batch_ptr=rows, token_chunk_offset_ptr=offsets)
