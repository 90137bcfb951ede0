"""Exports of kernels: writing one, its header, libraries and manifest, and loading it again."""
