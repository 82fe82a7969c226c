"""Which of a layer's batches our attention serves, by the FlashAttention that it runs beside."""

from enum import Enum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ebbtide.engines.common.table import SHORT_PREFILLS


class Batches(Enum):
    """The values are what the start-up table says."""

    ALL = ""
    ALL_BUT_SHORT_PREFILLS = SHORT_PREFILLS.format("vLLM")  # beside FlashAttention-3
    LONG_PREFILLS = "long prefills; other batches stay on FlashAttention-4"

    @property
    def takes_unquantised_queries(self) -> bool:
        """If most batches are vLLM's, the quantiser stays in its compiled graph, where it fuses."""
        return self is not Batches.LONG_PREFILLS


Lengths = npt.NDArray[np.int64]  # of each sequence in a batch


class Rule(NamedTuple):
    """When our gain on a batch's long prefills outweighs our costs, all in query-key pairs."""

    long_query: int  # a sequence with fewer new tokens may gain nothing from our prefill kernel
    fixed_cost: int  # our planning and staging launches
    key_cost: int  # our loss for each KV head's key in the other sequences

    def favours_us(self, queries: Lengths, keys: Lengths, heads: int, kv_heads: int) -> bool:
        """A sequence's keys include its new tokens."""
        is_long = queries >= self.long_query
        pairs = (queries * (keys - queries // 2))[is_long].sum()
        cost = self.fixed_cost + self.key_cost * keys[~is_long].sum() * kv_heads
        return bool(pairs * heads >= cost)


# By head size. `benchmarks/attention_rule.py` holds them to FlashAttention-4's timings.
LONG_PREFILL_RULES = {
    64: Rule(4096, 1 << 28, 512),
    128: Rule(4096, 1 << 28, 512),
    256: Rule(2048, 1 << 26, 256),
}
LONG_QUERY = min(rule.long_query for rule in LONG_PREFILL_RULES.values())
