"""Attention over an FP8 cache, beside vLLM's FlashAttention."""
