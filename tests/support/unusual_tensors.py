"""PyTorch tensors that mean more than their bytes say."""

import torch


class Doubled(torch.Tensor):
    """Its products are twice a plain tensor's."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function.__name__ in ("matmul", "__matmul__") else result


def negated(tensor):
    """The same values, contiguous, with their negatives in memory."""
    return torch._neg_view(-tensor)


def zero(tensor):
    """Zeros with no memory, as forward-mode differentiation makes."""
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype)
