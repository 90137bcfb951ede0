"""Loading and launching cubins through the CUDA driver."""
