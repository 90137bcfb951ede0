"""The calls that stand in a rewritten graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tunefarm.core.graph.nodes import Operand, Site
from tunefarm.pytorch.state import STATE
from tunefarm.runtime.kernel import Kernel

_GPU_ALIGNMENT = 16


def kernel_call(site: Site, kernel: Kernel, strides: Sequence[int]) -> Callable[..., torch.Tensor]:
    """It takes the site's sources, with a mask already made additive, and gives what PyTorch would, strides too."""
    constant, shape = site.workload.constant_place, site.result.sizes
    steps = [
        (place == constant, argument.shape if argument.name == "mask" else one.shape, one.order)
        for place, (one, argument) in enumerate(zip(site.operands, site.workload.arguments, strict=False))
    ]

    def tunefarm_kernel(*sources: torch.Tensor) -> torch.Tensor:
        inputs: list[Any] = []
        for (packs, sizes, order), source in zip(steps, sources, strict=True):
            if packs:
                inputs.append(STATE.packed(kernel, source, sizes))
                continue
            tensor = source.detach() if source.requires_grad else source
            tensor = tensor if tensor.shape == sizes else tensor.reshape(sizes)
            tensor = (tensor.permute(order) if order else tensor).contiguous()
            inputs.append(tensor.clone() if tensor.is_cuda and tensor.data_ptr() % _GPU_ALIGNMENT else tensor)
        out: torch.Tensor = kernel(*inputs)
        out = (out.permute(site.order) if site.order else out).reshape(shape)
        if out.stride() == strides or same_strides(shape, out.stride(), strides):
            return out
        return out.new_empty_strided(shape, strides).copy_(out)

    return tunefarm_kernel


def mask_call(operand: Operand, site: Site) -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes a mask additive and whole. Layers share the result."""
    argument = site.workload.arguments[3]
    dtype = getattr(torch, argument.dtype)

    def tunefarm_mask(mask: torch.Tensor) -> torch.Tensor:
        if operand.masking:
            mask = torch.where(mask, *operand.masking)
        return mask.to(dtype).reshape(operand.shape).expand(argument.shape).contiguous()

    return tunefarm_mask


def same_strides(shape: Sequence[int], one: Sequence[int], other: Sequence[int]) -> bool:
    return all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, one, other, strict=True))
