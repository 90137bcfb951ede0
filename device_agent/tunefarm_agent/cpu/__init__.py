"""Verifying and timing on a CPU."""
