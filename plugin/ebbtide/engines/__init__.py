"""The adapters: an engine's metadata in, an op call out."""
