"""Which of a layer's batches our attention serves."""

from enum import Enum

from ebbtide.ops.attention import max_decode_tokens

# By head size, the most query heads to a KV head with which our steps keep up with
# FlashAttention-4's. At 128, a group of 16 loses on short contexts and one of 8 hasn't been timed.
# Nor have head size 64, and groups of over 8 at 256.
WIDEST_GROUP = {64: 0, 128: 5, 256: 8}
# With more query rows to a KV head, our products limit a verify before memory does.
WIDEST_STEP = 48


class Batches(Enum):
    """The values are what the start-up table says."""

    ALL = ""
    PREFILLS = "prefills; decode and verify stay on FlashAttention-4"

    @property
    def takes_unquantised_queries(self) -> bool:
        """If most steps are vLLM's, the quantiser stays in its compiled graph, where it fuses."""
        return self is Batches.ALL


def beside_flash_attention_4(step_tokens: int, group: int, head_size: int) -> Batches:
    """For a layer with `group` query heads to a KV head."""
    is_narrow = step_tokens <= max_decode_tokens(group, WIDEST_STEP)
    return Batches.ALL if is_narrow and group <= WIDEST_GROUP[head_size] else Batches.PREFILLS
