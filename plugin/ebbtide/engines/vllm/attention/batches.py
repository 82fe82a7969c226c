"""Which of a layer's batches our attention serves, by the FlashAttention that it runs beside."""

from enum import Enum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ebbtide.engines.common.table import SHORT_PREFILLS

# A sequence with fewer new tokens gains nothing from our prefill kernel.
LONG_QUERY = 1024


class Batches(Enum):
    """The values are what the start-up table says."""

    ALL = ""
    ALL_BUT_SHORT_PREFILLS = SHORT_PREFILLS.format("vLLM")  # beside FlashAttention-3
    LONG_PREFILLS = "long prefills; other batches stay on FlashAttention-4"

    @property
    def takes_unquantised_queries(self) -> bool:
        """Where most batches are vLLM's, it goes on quantising them in its own graph."""
        return self is not Batches.LONG_PREFILLS


class Work(NamedTuple):
    """Of one batch, for one head."""

    long_pairs: int  # of a query and a key, in the sequences with long queries
    other_keys: int  # in all the other sequences

    @classmethod
    def of(cls, queries: npt.NDArray[np.int64], keys: npt.NDArray[np.int64]) -> "Work":
        """From each sequence's new tokens, and its keys with those included."""
        is_long = queries >= LONG_QUERY
        pairs = queries * (keys - queries // 2)
        return cls(int(pairs[is_long].sum()), int(keys[~is_long].sum()))


class Rule(NamedTuple):
    """What our gain on long prefills must pay for, in query-key pairs of one query head."""

    fixed_cost: int  # our planning and staging launches
    key_cost: int  # our loss for each KV head's key in the other sequences

    def favours_us(self, work: Work, heads: int, kv_heads: int) -> bool:
        return (
            work.long_pairs * heads >= self.fixed_cost + self.key_cost * work.other_keys * kv_heads
        )


# By head size. `benchmarks/attention_rule.py` holds them to FlashAttention-4's timings.
LONG_PREFILL_RULES = {128: Rule(1 << 28, 512), 256: Rule(1 << 26, 256)}
