"""The calls that stand in a rewritten graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tunefarm.core.graph.nodes import Operand, Site
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.pytorch.sizes import Sizes, example_of
from tunefarm.pytorch.state import STATE
from tunefarm.runtime.kernel import Kernel

MASK_PLACE = 3
_GPU_ALIGNMENT = 16
_Step = Callable[[torch.Tensor], Any]


def sources_of(site: Site) -> list[fx.Node]:
    """What the kernel's call reads. A constant is read before any cast, which is made when it is packed."""
    nodes = [one.source for one in site.operands]
    if (place := site.workload.constant_place) is not None and nodes[place].op == "cast":
        nodes[place] = nodes[place].inputs[0]
    return [one.origin for one in nodes]


def has_mask(site: Site) -> bool:
    return isinstance(site.workload, Attention) and site.workload.mask


def kernel_call(site: Site, kernel: Kernel, sizes: Sizes) -> Callable[..., torch.Tensor]:
    """It takes the site's sources, with a mask already made additive, and gives a new tensor with PyTorch's strides."""
    steps = [(place, step) for place in range(len(site.operands)) if (step := _input_step(site, place, kernel, sizes))]
    finish = _output_step(site, sizes.strides(site.result.origin) or ())

    def tunefarm_kernel(*sources: torch.Tensor) -> torch.Tensor:
        inputs = list(sources)
        for place, step in steps:
            inputs[place] = step(inputs[place])
        out: torch.Tensor = kernel(*inputs)
        return finish(out) if finish else out

    return tunefarm_kernel


def mask_call(site: Site) -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes a mask additive and whole. Layers share the result."""
    operand, argument = site.operands[MASK_PLACE], site.workload.arguments[MASK_PLACE]
    dtype, device = getattr(torch, argument.dtype), example_of(site.result.origin).device
    values = [torch.tensor(one, dtype=dtype, device=device) for one in operand.masking or ()]

    def tunefarm_mask(mask: torch.Tensor) -> torch.Tensor:
        added = torch.where(mask, values[0], values[1]) if values else mask.to(dtype)
        return added.reshape(operand.shape).expand(argument.shape).contiguous()

    return tunefarm_mask


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return _same_strides(shape, strides, torch.empty(shape, device="meta").stride())


def _same_strides(shape: Sequence[int], one: Sequence[int], other: Sequence[int]) -> bool:
    return all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, one, other, strict=True))


def _input_step(site: Site, place: int, kernel: Kernel, sizes: Sizes) -> _Step | None:
    operand = site.operands[place]
    if place == site.workload.constant_place:
        shape, dtype = operand.shape, getattr(torch, site.workload.arguments[place].dtype)
        return lambda weight: STATE.weights.packed(kernel, weight, shape, dtype)
    step = None if has_mask(site) and place == MASK_PLACE else _layout_step(operand, sizes)
    if example_of(site.result.origin).is_cpu:
        return step
    return lambda tensor: _fit_for_gpu(step(tensor) if step else tensor)


def _layout_step(operand: Operand, sizes: Sizes) -> _Step | None:
    shape, order, source = operand.shape, operand.order, operand.source
    if order:
        return lambda tensor: tensor.reshape(shape).permute(order).contiguous()
    if not shape or not is_contiguous(source.sizes, sizes.strides(source.origin) or ()):
        return lambda tensor: tensor.reshape(shape).contiguous()
    return None if source.sizes == shape else lambda tensor: tensor.reshape(*shape)  # This spelling is parsed sooner.


def _fit_for_gpu(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.data_ptr() % _GPU_ALIGNMENT or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _output_step(site: Site, strides: tuple[int, ...]) -> _Step | None:
    """The result is never a view, so it may be reshaped in place as eager's may."""
    shape, order, own = site.result.sizes, site.order, site.workload.arguments[-1].shape

    def arranged(out: torch.Tensor) -> torch.Tensor:
        return (out.permute(order) if order else out).reshape(shape)

    example = torch.empty(own, device="meta")
    if (own, example.stride()) == (shape, strides) and not order:
        return None
    turned = example.permute(order) if order else example
    if (turned.shape == shape or turned.is_contiguous()) and _same_strides(shape, arranged(example).stride(), strides):
        return lambda out: out.as_strided_(shape, strides)
    return lambda out: out.new_empty_strided(shape, strides).copy_(arranged(out))
