"""Our attention over an FP8 cache, and the memory of vLLM's FlashAttention."""
