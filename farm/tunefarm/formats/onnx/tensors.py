"""What is known of one of a model's tensors."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tunefarm.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, STORAGE, UINT8
from tunefarm.core.workload import Array

MAX_VALUES = 1 << 22
_MAX_STORED = 1 << 12
KINDS = {"float32": onnx.TensorProto.FLOAT, "float16": onnx.TensorProto.FLOAT16, "bfloat16": onnx.TensorProto.BFLOAT16}
KINDS |= {"uint8": onnx.TensorProto.UINT8}
"""ONNX's numbers for the types that kernels take."""


@dataclass(frozen=True)
class Tensor:
    dims: tuple[int | None, ...] | None = None
    """Its rank may be known where some of its sizes are not."""
    kind: int = 0
    """ONNX's number for its element type."""
    values: Array | None = None
    weight: bool = False
    overridable: bool = False
    """Whether it follows from an initializer for which a caller may feed other values."""

    @property
    def shape(self) -> tuple[int, ...] | None:
        known = tuple(size for size in self.dims or () if size is not None)
        return known if known == self.dims else None

    @property
    def dtype(self) -> str:
        if self.kind == onnx.TensorProto.BFLOAT16:  # onnx 1.17 calls it float32.
            return BFLOAT16
        return str(helper.tensor_dtype_to_np_dtype(self.kind)) if self.kind else "of an unknown type"


def typed(kind: onnx.TypeProto, sizes: Mapping[str, int]) -> Tensor:
    tensor = kind.tensor_type
    dims = [dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param, -1) for dim in tensor.shape.dim]
    return Tensor(
        tuple(None if size < 0 else size for size in dims) if tensor.HasField("shape") else None, tensor.elem_type
    )


def in_common(tensors: Sequence[Tensor]) -> Tensor:
    """What holds of a tensor that may be any of these."""
    shapes = [one.dims for one in tensors if one.dims is not None]
    if len(shapes) < len(tensors) or len(set(map(len, shapes))) != 1:
        return Tensor(kind=max((one.kind for one in tensors), default=0))
    return Tensor(tuple(own[0] if len(set(own)) == 1 else None for own in zip(*shapes, strict=True)), tensors[0].kind)


def stored(tensor: onnx.TensorProto, folder: Path) -> Tensor:
    """Large floats and bytes are weights, whose values do not matter, unless they have a mask's four axes."""
    count, values = math.prod(tensor.dims), None
    like_weight = Tensor(kind=tensor.data_type).dtype in (*STORAGE, FLOAT64, UINT8) and len(tensor.dims) != 4
    if count <= (_MAX_STORED if like_weight else MAX_VALUES):
        with contextlib.suppress(OSError, onnx.checker.ValidationError):  # Its own file need not have come along.
            values = stored_values(tensor, folder)
    return Tensor(tuple(tensor.dims), tensor.data_type, values, True)


def stored_values(tensor: onnx.TensorProto, folder: Path) -> Array:
    own = onnx.TensorProto()
    own.CopyFrom(tensor)  # Reading external data puts it into the message.
    values = numpy_helper.to_array(own, str(folder))
    if own.data_type == onnx.TensorProto.BFLOAT16 and own.raw_data:  # onnx 1.17 misreads these bytes.
        values = np.frombuffer(own.raw_data, BFLOAT16.numpy).reshape(own.dims)
    return widened(values, own.data_type)


def widened(values: Array, kind: int) -> Array:
    """bfloat16 values are kept as float32, since each version of onnx has its own array type for them."""
    if kind == onnx.TensorProto.BFLOAT16 and values.itemsize == BFLOAT16.item_bytes:
        return values.view(BFLOAT16.numpy).astype(FLOAT32.numpy)
    return values
