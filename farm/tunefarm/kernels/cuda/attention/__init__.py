"""The CUDA template for fused attention, with its tiled kernel and its decoding one."""
