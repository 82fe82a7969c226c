"""Which of a layer's batches our attention serves."""

from enum import Enum

from ebbtide.ops.attention import MAX_DECODE_TOKENS

# The most query rows to a KV head with which our verify keeps up with FlashAttention-4's.
WIDEST_VERIFY = 48


class Batches(Enum):
    """The values are what the start-up table says."""

    ALL = ""
    ALL_BUT_WIDE_VERIFIES = f"verifies of over {WIDEST_VERIFY} query rows stay on FlashAttention-4"

    @property
    def takes_unquantised_queries(self) -> bool:
        """If most steps are vLLM's, the quantiser stays in its compiled graph, where it fuses."""
        return self is Batches.ALL


def is_wide_verify(tokens: int, group: int) -> bool:
    """For a batch whose longest sequence has `tokens`, with `group` query heads to a KV head."""
    return tokens <= MAX_DECODE_TOKENS and tokens * group > WIDEST_VERIFY
