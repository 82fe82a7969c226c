"""Subclasses of vLLM's recurrent layers, which run our kernels."""
