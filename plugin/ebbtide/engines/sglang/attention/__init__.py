"""Attention over an FP8 cache, beside SGLang's FlashAttention."""
