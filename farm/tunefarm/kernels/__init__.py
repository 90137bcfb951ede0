"""Kernel templates and their compilers, with one folder for each backend."""
