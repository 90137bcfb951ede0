"""Operators along each row of a matrix."""
