"""Users' own kernels, in C, C++ or CUDA."""
