"""The CUDA templates, and NVRTC."""
