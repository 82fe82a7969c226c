"""Checks that a model gives the same log-probabilities with ebbtide as without it."""
