"""The operator `tunefarm::quantized_matmul`, in plain PyTorch. The backend puts kernels in its place."""

from typing import Any

import torch

from tunefarm.core.dtypes import FLOAT64, STORAGE, type_name
from tunefarm.core.errors import InputError
from tunefarm.core.operators.contraction.quantization import Quantization

_FLOATS = {**STORAGE, FLOAT64: FLOAT64}
_PANEL_WEIGHTS = {"cpu": 1 << 20}
"""How many weights are floats at one time. A CPU's stay in its cache, and a GPU's must be worth their launches."""
_LARGE_PANEL = 1 << 26


def layout_of(bits: int, group: int, depth: int, columns: int, dtype: torch.dtype) -> Quantization:
    if type_name(dtype) not in _FLOATS:
        raise InputError(f"a quantized layer cannot compute in {type_name(dtype)}; use {', '.join(STORAGE)}")
    return Quantization(bits, group, depth, columns, _FLOATS[type_name(dtype)])


def dequantized(weight: torch.Tensor, layout: Quantization, dtype: torch.dtype, panel: slice) -> torch.Tensor:
    """Some columns of the weight [K, N]."""
    scales, zeros, q = weight.tensor_split([layout.zeros_offset, layout.values_offset])
    scales = scales.view(getattr(torch, layout.dtype))
    scales, zeros, q = (one.view(-1, 1, layout.columns)[..., panel] for one in (scales, zeros, q))
    if layout.bits == 4:
        q = torch.cat([q & 15, q >> 4], 1).flatten(0, 1)[: layout.depth]
    values = q.reshape(layout.groups, layout.group, -1).to(dtype)
    return values.sub_(zeros.to(dtype)).mul_(scales.to(dtype)).flatten(0, 1)


@torch.library.custom_op(
    "tunefarm::quantized_matmul",
    mutates_args=(),
    schema="(Tensor x, Tensor weight, int columns, int bits, int group) -> Tensor",  # Not SymInt, so never symbolic.
)
def quantized_matmul(x: torch.Tensor, weight: torch.Tensor, columns: int, bits: int, group: int) -> torch.Tensor:
    """`weight` is a `Quantization`'s buffer, with its scales in the type of `x`."""
    layout, result = _checked(x, weight, columns, bits, group), x.new_empty((*x.shape[:-1], columns))
    dtype = x.dtype if x.is_cuda and layout.dtype.tensor_cores else torch.promote_types(x.dtype, torch.float32)
    width, wide = max(64, _PANEL_WEIGHTS.get(x.device.type, _LARGE_PANEL) // layout.depth), x.to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, columns, width):
            panel = slice(start, start + width)
            result[..., panel] = wide @ dequantized(weight, layout, dtype, panel)
    return result


@quantized_matmul.register_fake
def _fake(x: torch.Tensor, weight: torch.Tensor, columns: int, bits: int, group: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], columns))


def _checked(x: torch.Tensor, weight: torch.Tensor, columns: int, bits: int, group: int) -> Quantization:
    layout = layout_of(bits, group, x.shape[-1], columns, x.dtype)
    if (weight.dtype, weight.shape) != (torch.uint8, (layout.size_bytes,)):
        raise InputError(
            f"the weight is {type_name(weight.dtype)} {list(weight.shape)}, but this product takes uint8 "
            f"[{layout.size_bytes}]; convert a quantized layer with .to(), and not its tensors"
        )
    return layout


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weight, columns, bits, group = inputs
    ctx.layout = layout_of(bits, group, int(x.shape[-1]), columns, x.dtype)
    ctx.save_for_backward(weight)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    weight = dequantized(ctx.saved_tensors[0], ctx.layout, gradient.dtype, slice(None))
    return gradient @ weight.T, None, None, None, None


quantized_matmul.register_autograd(_backward, setup_context=_keep_weight)
