"""How large a log an engine can afford. The log's memory comes out of the cache's."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ebbtide.ops.log import MAX_ENTRIES

# Where the log frees no draft blocks, it may take only this share of the cache.
DECODE_SHARE = 0.05
# A shorter log is written back so often that it saves little.
FEWEST_DECODE_ENTRIES = 4


@dataclass(frozen=True)
class Cache:
    """An engine's cache before the log."""

    blocks: int
    block_bytes: int
    graph_blocks: int  # how many of the blocks vLLM may still give up to CUDA graphs
    fewest_request_blocks: int  # the least that a running request holds alone
    longest_request_blocks: int  # at max_model_len, with the null block
    max_num_seqs: int
    unclaimed_blocks: int | None  # if the number of blocks is fixed, how many more would fit


class RowBytes(NamedTuple):
    """What a request takes in all of a worker's layers. Both are 0 if it has no recurrent one."""

    entry: int = 0  # for each token
    cursor: int = 0


@dataclass(frozen=True)
class LogPlan:
    rows: int
    capacity: int
    nbytes: int
    keeps_draft_blocks: bool = False  # whether requests still have vLLM's block for each draft

    def sized(self, row: RowBytes) -> "LogPlan":
        """The same rows and capacity, in a worker where a request takes this much."""
        return replace(self, nbytes=self.rows * (self.capacity * row.entry + row.cursor))


def plan_log(cache: Cache, row: RowBytes, drafts: int, frees_blocks: bool) -> LogPlan | None:
    """The longest log that leaves vLLM able to start."""
    rows = max(1, min(cache.max_num_seqs, (cache.blocks - 1) // cache.fewest_request_blocks))
    spare = _spare_blocks(cache, frees_blocks) * cache.block_bytes // rows
    capacity = min(MAX_ENTRIES, (spare - row.cursor) // row.entry)
    if capacity < (drafts + 1 if drafts else FEWEST_DECODE_ENTRIES):
        return None
    return LogPlan(rows, capacity, 0, drafts > 0 and not frees_blocks).sized(row)


def _spare_blocks(cache: Cache, frees_blocks: bool) -> int:
    if cache.unclaimed_blocks is not None:
        return cache.unclaimed_blocks
    kept_blocks = cache.blocks - cache.graph_blocks
    spare = kept_blocks // 2 if frees_blocks else int(kept_blocks * DECODE_SHARE)

    # vLLM refuses to start without a block for each request, or room for the longest one. The log
    # leaves room for each of these, unless the cache is too small for it anyway.
    if cache.max_num_seqs <= cache.blocks:
        spare = min(spare, cache.blocks - cache.max_num_seqs)
    if cache.longest_request_blocks <= cache.blocks:
        spare = min(spare, kept_blocks - cache.longest_request_blocks)
    return spare
