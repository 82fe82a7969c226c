"""Starts an engine in a child process and observes it, for `bench` and `parity`."""
