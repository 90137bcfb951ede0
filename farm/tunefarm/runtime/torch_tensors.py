"""PyTorch's tensors, which may mean more than their bytes say. PyTorch is never imported here, only found."""

import sys
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.core.workload import Argument, Array


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_lazy(tensor: Any) -> bool:
    """Whether PyTorch negates, conjugates or zeroes it on reading, so that its memory holds other values."""
    return bool(tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def is_dense(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not (tensor.is_nested or tensor.is_quantized)


def check_plain(tensor: Any, name: str) -> None:
    """Refuses a tensor that carries something which a kernel would drop."""
    torch = sys.modules["torch"]
    if _overrides_operators(type(tensor)):
        raise InputError(f"{name} is a {type(tensor).__name__}, which redefines operators; pass a plain tensor")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        raise InputError(f"{name} is wrapped by a torch.func transform; call the kernel outside the transform")
    if not is_dense(tensor) or tensor.is_meta:
        raise InputError(f"{name} is not a dense tensor in memory; pass one that is")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise InputError(f"{name} has a forward-mode tangent, which a kernel would drop; pass its primal")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InputError(f"{name} needs a gradient, which a kernel does not give; detach it, or use torch.no_grad()")


def resolved(tensor: Any, argument: Argument, copy: bool = True) -> Any:
    """A tensor whose memory holds its values. It is the same memory unless the tensor is lazy."""
    check_plain(tensor, argument.name)
    if not is_lazy(tensor):
        return tensor.detach()
    if argument.role != "in" or not copy:
        raise InputError(f"{argument.name} is lazily negated, conjugated or zero; pass its clone()")
    return tensor.clone()


def as_array(tensor: Any, argument: Argument) -> Array:
    """A view for numpy of a tensor on the CPU. It crosses as integers, since numpy's DLPack lacks some floats."""
    tensor = resolved(tensor, argument)
    argument.check(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    bits = tensor.view(getattr(sys.modules["torch"], f"int{argument.dtype.bits}"))
    return np.from_dlpack(bits).view(argument.dtype.numpy)


def note_written(tensor: Any) -> None:
    """Tells autograd, and whatever else reads version counters, that a kernel wrote to the tensor."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def plain_address(tensor: Any, dtype: Any, size_bytes: int | None) -> int:
    """For a tensor that a traced graph vouches for: its address, or 0 if it is not, after all, what was traced.

    With a size, it must be contiguous.
    """
    try:
        if tensor.dtype is dtype and (size_bytes is None or (tensor.nbytes == size_bytes and tensor.is_contiguous())):
            address: int = tensor.data_ptr()
            if not address % dtype.itemsize and (address >> 32 or address > tensor.storage_offset() * dtype.itemsize):
                return address
    except RuntimeError:
        pass
    return 0


class DirectTensors:
    """Finds the memory of one argument's tensors on the CPU or on one GPU, several times faster than DLPack does."""

    def __init__(self, argument: Argument, gpu: int | None = None) -> None:
        torch = sys.modules["torch"]
        self._types, self._forward_ad = (torch.Tensor, torch.nn.Parameter), torch.autograd.forward_ad
        self._dtype, self._shape = getattr(torch, argument.dtype), argument.shape
        self._ranged = bool(argument.ranged_shape)
        self._is_grad_enabled, self._gpu = torch.is_grad_enabled, gpu

    def address(self, tensor: Any) -> int:
        """The address of its first element, or 0 unless the tensor is plainly what the kernel takes."""
        try:
            if (
                type(tensor) in self._types
                and tensor.dtype is self._dtype
                and (self._ranged or tensor.shape == self._shape)
                and (tensor.is_cpu if self._gpu is None else tensor.is_cuda and tensor.get_device() == self._gpu)
                and tensor.is_contiguous()
                and not tensor.is_neg()
                and not (tensor.requires_grad and self._is_grad_enabled())
                and self._forward_ad._current_level < 0
            ):
                address: int = tensor.data_ptr()
                # Zero tensors and functional wrappers have no memory, so their address is their offset alone.
                return address if address >> 32 or address > tensor.storage_offset() * tensor.itemsize else 0
        except RuntimeError:  # Wrapped, sparse and nested tensors have no answer to some of these questions.
            pass
        return 0

    def empty_like(self, example: Any, shape: tuple[int, ...]) -> Any:
        if example.dtype is self._dtype and shape:  # This spelling is parsed sooner.
            return example.new_empty(*shape)
        return example.new_empty(shape, dtype=self._dtype)


def _overrides_operators(kind: Any) -> bool:
    torch = sys.modules["torch"]
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    usual = torch.Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__
    return function not in usual or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
