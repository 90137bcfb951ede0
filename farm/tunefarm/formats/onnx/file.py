"""The public `read_onnx`, which can be imported without the onnx package."""

import os
from pathlib import Path

from tunefarm.core.dtypes import storage_dtype
from tunefarm.core.network import Dims, Network, OnnxSource
from tunefarm.core.sizes import positive_int
from tunefarm.formats.onnx import require_onnx


def read_onnx(
    path: str | os.PathLike[str], dims: Dims | None = None, *, dtype: object = None, threads: int = 1
) -> Network:
    """Reads the workloads at each combination of the sizes in `dims`, as if the model were converted to `dtype`.

    A size may be a `range` with no step, or the text LO..HI, and the workloads then have ranges. It may also be a
    formula of the other sizes, such as `"past + sequence"`.
    """
    converted = None if dtype is None else storage_dtype(dtype)
    source = OnnxSource(Path(path), dims or {}, converted, positive_int("threads", threads))
    require_onnx()
    from tunefarm.formats.onnx.reading import Reader

    return Reader(source).network()
