"""The CUDA templates for matrix products, on plain FMAs and on tensor cores."""
