"""Public functions over `torch.ops.ebbtide`. They know no engine."""
