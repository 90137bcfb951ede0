"""The CUDA templates for convolutions: as an implicit GEMM, and depthwise."""
