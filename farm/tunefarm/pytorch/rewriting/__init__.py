"""Builds the graph that calls the chosen kernels."""
