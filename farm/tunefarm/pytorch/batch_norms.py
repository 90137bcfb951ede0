"""Folds a batch norm into the convolution before it."""

from typing import NamedTuple

import torch


class Folding(NamedTuple):
    names: tuple[str, ...]
    """The keys of `BatchNorm.tensors`, in the order in which the tensors are passed."""
    eps: float

    def apply(self, filters: torch.Tensor, tensors: tuple[torch.Tensor, ...], dtype: torch.dtype) -> list[torch.Tensor]:
        """The filters and the bias of the one convolution that does both."""
        given = {name: one.detach().float() for name, one in zip(self.names, tensors, strict=True)}
        factor = (given["variance"] + self.eps).rsqrt() * given.get("scale", 1.0)
        bias = (given.get("bias", 0.0) - given["mean"]) * factor + given.get("shift", 0.0)
        return [(filters.detach() * factor.view(-1, *[1] * (filters.dim() - 1))).to(dtype), bias.to(dtype)]
