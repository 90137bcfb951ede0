"""Reads the integer weights of a checkpoint's folder or of an ONNX file."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.formats.checkpoints.folder import Checkpoint
from tunefarm.formats.integer_weights import QuantizedWeight
from tunefarm.formats.onnx import require_onnx


def read_quantized(path: str | os.PathLike[str]) -> Mapping[str, QuantizedWeight]:
    """The quantized layers of a GPTQ or AWQ folder, or the `MatMulNBits` weights of an ONNX file, by name.

    Each is read when it is looked up, so a model need not fit in memory.
    """
    if (path := Path(path)).suffix.lower() != ".onnx" or path.is_dir():
        checkpoint = Checkpoint(path)
        return _Lazy({name: functools.partial(checkpoint.layer, name) for name in checkpoint.layers})
    require_onnx()
    from tunefarm.formats.onnx.loading import load_model
    from tunefarm.formats.onnx.nbits import weight_readers

    if not (readers := weight_readers(load_model(path), path)):
        raise InputError(f"{path} has no MatMulNBits node; quantize it with ONNX Runtime, in the QOperator format")
    return _Lazy(readers)


class _Lazy(Mapping[str, QuantizedWeight]):
    def __init__(self, readers: Mapping[str, Callable[[], QuantizedWeight]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> QuantizedWeight:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
