"""Writes an ONNX model with custom operators in the place of its tuned parts, and the library that has those."""

MODEL, DATA, LIBRARY = "model.onnx", "model.tunefarm.data", "libtunefarm_ops.so"
