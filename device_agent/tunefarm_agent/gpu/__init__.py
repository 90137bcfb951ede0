"""Verifying and timing on a GPU, and watching its state meanwhile."""
