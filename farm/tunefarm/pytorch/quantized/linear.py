"""A linear layer whose weights are integers."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from tunefarm.core.dtypes import BFLOAT16, INTEGER_WEIGHTS, type_name
from tunefarm.core.errors import InputError
from tunefarm.core.operators.contraction.quantization import Quantization
from tunefarm.core.workload import Array
from tunefarm.formats.integer_weights import QuantizedWeight
from tunefarm.pytorch.quantized.product import dequantized, layout_of, quantized_matmul


class QuantizedLinear(nn.Module):
    order: torch.Tensor | None
    encoding: torch.Tensor
    """Tells a state dict of another layout apart, since the bytes alone do not."""

    def __init__(self, weight: QuantizedWeight, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features, self.out_features = weight.q.shape
        self.bits, self.group, self.dtype = INTEGER_WEIGHTS[weight.weights], weight.group, dtype
        layout = self._layout()
        joined = layout.join(weight.q, weight.scales.astype(layout.dtype.numpy), weight.zeros)
        # A parameter with its own storage, since the backend compares any other tensor whole on every call.
        self.qweight = nn.Parameter(torch.from_numpy(joined), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias.detach().to(dtype, copy=True), bias.requires_grad)
        self.register_buffer("order", None if weight.order is None else torch.from_numpy(weight.order))
        self.register_buffer("encoding", torch.tensor(self._encoding(), device="cpu"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Under autocast only the result has autocast's type, since the scales are kept in the layer's own."""
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            return self._product(x.to(self.dtype)).to(torch.get_autocast_dtype(x.device.type))
        return self._product(x)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != self.dtype or x.shape[-1:] != (self.in_features,):
            raise InputError(
                f"the input is {type_name(x.dtype)} {list(x.shape)}, but the layer takes {type_name(self.dtype)} "
                f"[..., {self.in_features}]; convert the input, or the model with .to()"
            )
        if self.order is not None:
            x = x.index_select(-1, self.order)
        result: torch.Tensor = quantized_matmul(x, self.qweight, self.out_features, self.bits, self.group)
        return result if self.bias is None else result + self.bias

    @property
    def weight(self) -> torch.Tensor:
        """A dequantized copy [N, K], for models that read a layer's weight themselves."""
        rows = dequantized(self.qweight, self._layout(), self.dtype, slice(None))
        return (rows if self.order is None else rows[self.order.argsort()]).T

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, weights=int{self.bits}, group={self.group}, act_order={self.order is not None}"

    def _layout(self, dtype: torch.dtype | None = None) -> Quantization:
        return layout_of(self.bits, self.group, self.in_features, self.out_features, dtype or self.dtype)

    def _encoding(self) -> list[int]:
        return [self.bits, self.group, self._layout().dtype.mantissa_bits]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Every move and conversion of a module comes through here. One that converts floats converts the scales."""
        dtype = fn(self.qweight.new_empty(0, dtype=self.dtype)).dtype
        if fn(self.qweight.new_empty(0)).dtype != torch.uint8:
            raise InputError("this conversion would turn a quantized layer's integers into floats; use .to(dtype)")
        if dtype != self.dtype:
            self._layout(dtype)
            scales, rest = self.qweight.tensor_split([self._layout().zeros_offset])
            converted = scales.view(self.dtype).to(dtype).view(torch.uint8)
            self.qweight, self.dtype = nn.Parameter(torch.cat([converted, rest]), requires_grad=False), dtype
            self.encoding = self.encoding.new_tensor(self._encoding())
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        theirs, errors = state_dict.get(f"{prefix}encoding"), others[-1]
        if theirs is not None and theirs.tolist() != self._encoding():
            errors.append(
                f"{prefix}qweight was saved with other weights, another group or another dtype than int{self.bits}, "
                f"{self.group} and {type_name(self.dtype)}; quantize and convert this model as the saved one was"
            )
        else:
            super()._load_from_state_dict(state_dict, prefix, *others)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def as_tensor(values: Array) -> torch.Tensor:
    """PyTorch does not know numpy's bfloat16."""
    if values.dtype == BFLOAT16.numpy:
        return torch.from_numpy(values.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(values)
