"""The calls that stand in a rewritten graph. Each takes the factors of the call's sizes, and then its tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tunefarm.core.graph.nodes import BatchNorm, Node, Site
from tunefarm.core.operators.attention.workload import MASK_PLACE, Attention
from tunefarm.pytorch.batch_norms import Folding
from tunefarm.pytorch.graph.sizes import Factors, Sizes, example_of
from tunefarm.pytorch.planning.needs import kernel_sizes
from tunefarm.pytorch.state import STATE
from tunefarm.pytorch.weights import Packing
from tunefarm.runtime.kernel import Kernel
from tunefarm.runtime.kv_cache import shared_capacity
from tunefarm.runtime.signature import Packed

_GPU_ALIGNMENT = 16
Step = Callable[[Factors, Any], Any]


def sources_of(site: Site) -> list[fx.Node]:
    """What the kernel's call reads. A constant is read before any cast, which is made when it is packed."""
    nodes = [one.source for one in site.operands]
    if (place := site.workload.constant_place) is not None:
        nodes[place] = _before_cast(nodes[place])
    return [one.origin for one in nodes]


def _before_cast(weight: Node) -> Node:
    return weight.inputs[0] if weight.op == "cast" else weight


def norm_sources(norm: BatchNorm) -> list[fx.Node]:
    return [_before_cast(one).origin for one in norm.tensors.values()]


def takes_any_strides(site: Site, place: int, sizes: Sizes) -> bool:
    """Whether the call copies this operand to the kernel's layout whenever it lies otherwise."""
    operand = site.operands[place]
    if place == site.workload.constant_place or isinstance(site.workload, Attention) or operand.repeats != 1:
        return False
    return bool(operand.order) or not is_contiguous(operand.source.sizes, sizes.strides(operand.source.origin) or ())


def has_mask(site: Site) -> bool:
    return isinstance(site.workload, Attention) and site.workload.mask


class SiteCall:
    """Takes the site's sources, with a mask already made additive, and gives a new tensor with PyTorch's strides."""

    def __init__(self, site: Site, kernel: Kernel, sizes: Sizes, any_strides: bool = False) -> None:
        """With `any_strides`, the result stays as the kernel wrote it."""
        self.site, self.kernel, self.on_cpu = site, kernel, example_of(site.result.origin).is_cpu
        self.kernel_sizes = kernel_sizes(kernel.workload, site.workload) or []
        self.size_parameters = self.kernel_sizes + ([] if kernel.workload.capacity is None else self.kernel_sizes[-1:])
        self.arguments = (kernel.workload.at(self.kernel_sizes) if self.kernel_sizes else kernel.workload).arguments
        """The kernel's arguments hold the site's bytes, in the shapes that the kernel knows them by."""
        self.cache_axis = self._strided_cache_axis(sizes)
        self.copies = [self._copying_step(place, sizes) for place in range(len(site.operands))]
        """For each source, the step that copies it to the kernel's layout, or None if it lies so already."""
        self.source_shapes = [sizes.shape_reader(one.source.sizes) for one in site.operands]
        written, self.strides = self._written_strides(), sizes.strides(site.result.origin) or ()
        if any_strides and written is not None and not _same_strides(site.result.sizes, written, self.strides):
            self.strides = written
        self.writes_result = written is not None and _same_strides(site.result.sizes, written, self.strides)
        """Whether the kernel's bytes are the result's."""
        self.may_chain = self.on_cpu and self.writes_result and self.cache_axis is None
        steps = (self._input_step(place, sizes) for place in range(len(site.operands)))
        self._steps = [(place, step) for place, step in enumerate(steps) if step]
        self._finish = self._output_step(sizes)

    def tunefarm_kernel(self, factors: Factors, *sources: torch.Tensor) -> torch.Tensor:
        inputs = list(sources)
        for place, step in self._steps:
            inputs[place] = step(factors, inputs[place])
        if self.cache_axis is not None and not (self.on_cpu or self._gpu_reads_in_place(self.cache_axis, *inputs[1:3])):
            inputs[1:3] = map(_aligned_contiguous, inputs[1:3])
        out: torch.Tensor = self.kernel(*inputs)
        return self._finish(factors, out) if self._finish else out

    def folded(self, factors: Factors, filters: torch.Tensor, *norm: torch.Tensor) -> Sequence[Any]:
        """Gives the operands that a batch norm is folded into."""
        assert self.site.norm
        folding = Folding(tuple(self.site.norm.tensors), self.site.norm.eps)
        return STATE.weights.folded(self._packing, folding, filters, norm)

    def reads_in_place(self, place: int, strides: Sequence[int]) -> bool:
        """Whether an operand with these strides holds the very bytes that the kernel takes."""
        operand, shape = self.site.operands[place], self.site.operands[place].source.sizes
        if place == self.site.workload.constant_place or operand.repeats != 1:
            return False
        if not operand.order:
            return is_contiguous(shape, strides)
        return operand.shape == shape and is_contiguous(
            *([own[axis] for axis in operand.order] for own in (shape, strides))
        )

    @functools.cached_property
    def _packing(self) -> Packing:
        place = self.site.workload.constant_place or 0
        argument, operand = self.site.workload.arguments[place], self.site.operands[place]
        order = operand.order or (argument.pack_order if self.kernel.workload != self.site.workload else None)
        return Packing(self.kernel, operand.shape, order, getattr(torch, argument.dtype))

    def _strided_cache_axis(self, sizes: Sizes) -> int | None:
        """The cache axis, if the keys and values may be part of a KV cache. The kernel then reads their strides."""
        if self.kernel.workload.capacity is None:
            return None
        operands = self.site.operands[1:3]
        as_given = all(not one.order and one.source.sizes == self.arguments[1].shape for one in operands)
        dense = all(is_contiguous(one.source.sizes, sizes.strides(one.source.origin) or ()) for one in operands)
        return self.kernel.workload.arguments[1].cache_axis if as_given and not dense else None

    def _gpu_reads_in_place(self, axis: int, k: torch.Tensor, v: torch.Tensor) -> bool:
        aligned = not (k.data_ptr() | v.data_ptr()) % _GPU_ALIGNMENT
        capacity, most = shared_capacity(k, v, axis), self.kernel.workload.capacity
        return aligned and capacity is not None and most is not None and capacity <= most.high

    def _copying_step(self, place: int, sizes: Sizes) -> Step | None:
        site, operand = self.site, self.site.operands[place]
        if place == site.workload.constant_place:
            packing = self._packing
            return lambda _, weight: weight if isinstance(weight, Packed) else STATE.weights.packed(packing, weight)
        shape, order = sizes.shape_reader(operand.shape), operand.order
        if (has_mask(site) and place == MASK_PLACE) or (self.cache_axis is not None and place in (1, 2)):
            return None
        if operand.repeats != 1:
            repeats = sizes.reader(operand.repeats)
            return lambda factors, tensor: tensor.reshape(shape(factors)).repeat(repeats(factors), 1)
        if order:
            return lambda factors, tensor: tensor.reshape(shape(factors)).permute(order).contiguous()
        if not is_contiguous(operand.source.sizes, sizes.strides(operand.source.origin) or ()):
            return lambda factors, tensor: tensor.reshape(shape(factors)).contiguous()
        return None

    def _input_step(self, place: int, sizes: Sizes) -> Step | None:
        site, copy, wanted = self.site, self.copies[place], self.arguments[place].shape
        if place == site.workload.constant_place or (self.cache_axis is not None and place in (1, 2)):
            return copy
        as_site = copy or (has_mask(site) and place == MASK_PLACE)
        given = site.workload.arguments[place].shape if as_site else site.operands[place].source.sizes
        shape, reshapes, on_cpu = sizes.shape_reader(wanted), given != wanted, self.on_cpu

        def step(factors: Factors, tensor: torch.Tensor) -> torch.Tensor:
            tensor = copy(factors, tensor) if copy else tensor
            if reshapes:
                tensor = tensor.reshape(*shape(factors)) if wanted else tensor.reshape(())  # The first parses sooner.
            return tensor if on_cpu else _aligned_contiguous(tensor)

        return step if copy or reshapes or not on_cpu else None

    def _written_strides(self) -> tuple[int, ...] | None:
        """The result's strides as a view of the kernel's output, if it can be one."""
        shape, order = self.site.result.sizes, self.site.order
        example = torch.empty(self.site.output_shape, device="meta")
        permuted = example.permute(order) if order else example
        if permuted.shape == shape:  # A reshape would change a batch of one's stride, and hide that channels lie last.
            return permuted.stride()
        return permuted.reshape(shape).stride() if permuted.is_contiguous() else None

    def _output_step(self, sizes: Sizes) -> Step | None:
        """The result is never a view, so it may be reshaped in place as eager's may."""
        site, order, made = self.site, self.site.order, self.arguments[-1].shape
        shape, strides = sizes.shape_reader(site.result.sizes), sizes.shape_reader(self.strides)
        if (made, _contiguous_strides(made)) == (site.result.sizes, self.strides) and not order:
            return None
        if self.writes_result:
            return lambda factors, out: out.as_strided_(shape(factors), strides(factors))
        own = sizes.shape_reader(site.output_shape)

        def copied(factors: Factors, out: torch.Tensor) -> torch.Tensor:
            arranged = out.reshape(own(factors))
            arranged = (arranged.permute(order) if order else arranged).reshape(shape(factors))
            return out.new_empty_strided(shape(factors), strides(factors)).copy_(arranged)

        return copied


def mask_call(site: Site, sizes: Sizes) -> Callable[[Factors, torch.Tensor], torch.Tensor]:
    """Makes a mask additive and whole. Layers share the result."""
    operand, argument = site.operands[MASK_PLACE], site.workload.arguments[MASK_PLACE]
    dtype, device = getattr(torch, argument.dtype), example_of(site.result.origin).device
    values = [torch.tensor(one, dtype=dtype, device=device) for one in operand.masking or ()]
    given, whole = sizes.shape_reader(operand.shape), sizes.shape_reader(argument.shape)

    def tunefarm_mask(factors: Factors, mask: torch.Tensor) -> torch.Tensor:
        added = torch.where(mask, values[0], values[1]) if values else mask.to(dtype)
        return added.reshape(given(factors)).expand(whole(factors)).contiguous()

    return tunefarm_mask


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return _same_strides(shape, strides, _contiguous_strides(shape))


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(1, size) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _same_strides(shape: Sequence[int], one: Sequence[int], other: Sequence[int]) -> bool:
    return all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, one, other, strict=True))


def _aligned_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.data_ptr() % _GPU_ALIGNMENT or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
