"""Decides which kernels run in a graph, at fixed sizes or over a range."""
