"""Finds the workloads in a model. ONNX and PyTorch are first read into one kind of graph, so both give the same."""
