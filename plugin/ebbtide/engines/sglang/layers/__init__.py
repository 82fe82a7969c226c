"""SGLang's recurrent layers and their backends, on our kernels."""
