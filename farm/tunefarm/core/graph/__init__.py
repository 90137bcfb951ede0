"""The graph into which both ONNX and PyTorch are read, and on which operators' patterns match."""
