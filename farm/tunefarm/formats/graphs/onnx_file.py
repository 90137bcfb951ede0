"""Reads the workloads of an ONNX model. Its weights' values are not needed, nor their files."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tunefarm.core.dtypes import storage_dtype
from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.graph.nodes import Site
from tunefarm.core.index import Index, bounds
from tunefarm.core.network import Network
from tunefarm.core.sizes import positive_int, size_or_range
from tunefarm.formats.graphs.corners import ranged_sites
from tunefarm.formats.graphs.sites import Left, find_sites, network_of
from tunefarm.formats.text import in_case_of

if TYPE_CHECKING:
    import onnx

_MAX_COMBINATIONS = 256
_MAX_RANGES = 4
Dims = Mapping[str, int | str | Iterable[int | str]]


def read_onnx(
    path: str | os.PathLike[str],
    dims: Dims | None = None,
    *,
    dtype: object = None,
    threads: int = 1,
) -> Network:
    """Reads the workloads at each combination of the sizes in `dims`, as if the model were converted to `dtype`.

    A size may be a `range` with no step, or the text LO..HI, and the workloads then have ranges.
    """
    threads, converted = positive_int("threads", threads), None if dtype is None else storage_dtype(dtype)
    model = load_model(Path(path))
    from onnx import checker, shape_inference

    from tunefarm.formats.graphs.onnx_nodes import read_nodes
    from tunefarm.formats.graphs.onnx_shapes import declared, infer

    stored = {one.name for one in model.graph.initializer}
    inputs, sites, left = [one for one in model.graph.input if one.name not in stored], [], Left()

    def read_at(sizes: Mapping[str, int], ranged: bool) -> tuple[list[Site], Left]:
        try:
            tensors = infer(model, {one.name: declared(one, sizes) for one in inputs}, sizes, Path(path).parent)
            return find_sites(
                read_nodes(model, tensors),
                lambda node: {"dtype": converted or node.dtype, "threads": threads},
                ranged=ranged,
            )
        except (shape_inference.InferenceError, checker.ValidationError, ValueError, LookupError, TypeError) as error:
            given = " at " + ", ".join(f"{name}={size}" for name, size in sizes.items()) if sizes else ""
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{path} cannot run{given} ({cause}); check the sizes, or export it again") from None

    for sizes in _combinations(Path(path), _symbolic_sizes(Path(path), inputs), dims or {}):
        corners = list(itertools.product(*(dict.fromkeys(bounds(size)) for size in sizes.values())))
        named = [dict(zip(sizes, corner, strict=True)) for corner in corners]
        found, unfound = read_at(named[-1], ranged=False)
        if named[1:]:
            found, unfound = ranged_sites([read_at(one, ranged=True) for one in named], found)
        sites += found
        left |= unfound
    return network_of(sites, left)


def load_model(path: Path) -> "onnx.ModelProto":
    try:
        import onnx
        from google.protobuf.message import DecodeError
        from onnx.inliner import inline_local_functions
    except ImportError:
        raise InputError("reading ONNX needs tunefarm's onnx extra; run: pip install onnx") from None
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
        if not (model.graph.node and model.opset_import):
            raise DecodeError
        return inline_local_functions(model) if model.functions else model
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check the path") from None
    except (DecodeError, RuntimeError, onnx.checker.ValidationError):
        raise InputError(f"{path} is not a whole ONNX model; copy or export it again") from None


def _symbolic_sizes(path: Path, inputs: Iterable["onnx.ValueInfoProto"]) -> list[str]:
    """The names of the sizes that are open. One that has no name is given its input's, with its axis."""
    names = []
    for value in inputs:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value <= 0:
                if isinstance(name := dim.dim_param or value.name, bytes):  # So protobuf gives what is not UTF-8.
                    raise InputError(f"{path} has a damaged name; copy or export it again")
                dim.dim_param = dim.dim_param or f"{name}:{axis}"
                names.append(dim.dim_param)
    return list(dict.fromkeys(names))


def _combinations(path: Path, names: list[str], dims: Dims) -> list[dict[str, Index]]:
    dims = in_case_of(names, dims)
    for name in dims:
        if name not in names:
            has = f"it has {', '.join(names)}" if names else "all its sizes are fixed"
            raise InputError(f"{path} has no symbolic size {name!r}; {suggestion(name, names) or has}")
    if missing := [name for name in names if name not in dims]:
        example = " ".join(f"--dim {name}={1 if 'batch' in name.lower() else 128}" for name in missing)
        raise InputError(f"{path} leaves {' and '.join(missing)} open; give each a size, as in {example}")
    choices = [dict.fromkeys(size_or_range(name, one, name) for one in _listed(given)) for name, given in dims.items()]
    if sum(not all(isinstance(one, int) for one in own) for own in choices) > _MAX_RANGES:
        raise InputError(f"more than {_MAX_RANGES} sizes have ranges; give the others one number each")
    if not 0 < (count := math.prod(map(len, choices))) <= _MAX_COMBINATIONS:
        raise InputError(f"these sizes make {count:,} combinations; give 1 to {_MAX_COMBINATIONS}")
    return [dict(zip(dims, sizes, strict=True)) for sizes in itertools.product(*choices)]


def _listed(given: object) -> Iterable[object]:
    """A `range` with a step is a list of sizes."""
    one = isinstance(given, str) or (isinstance(given, range) and given.step == 1)
    return given if isinstance(given, Iterable) and not one else [given]
