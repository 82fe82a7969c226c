"""The ops in plain PyTorch: their CPU implementation and, in float64, their oracle."""
