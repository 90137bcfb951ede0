"""Buffers and reference outputs, by which a kernel's results are checked."""
