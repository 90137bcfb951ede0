"""Reads an ONNX model: its sizes, its shapes at those, and the sites at which kernels could run."""

import importlib.util

from tunefarm.core.errors import InputError


def require_onnx() -> None:
    """Call it before importing a module that imports onnx."""
    if not importlib.util.find_spec("onnx"):
        raise InputError("reading ONNX needs tunefarm's onnx extra; run: pip install onnx")
