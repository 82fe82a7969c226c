"""Deferred state writes: the log's size, and its commit after each step."""
