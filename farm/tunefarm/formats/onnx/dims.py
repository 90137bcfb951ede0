"""A model's symbolic sizes: their names, the values that the user gives them, and the points at which it is read."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.index import Index, Variable, bounds, parse_index, substitute
from tunefarm.core.network import Dims
from tunefarm.core.sizes import read_size_or_range, size_or_range
from tunefarm.formats.onnx.tensors import Tensor
from tunefarm.formats.text import in_case_of

_MAX_COMBINATIONS = 256
_MAX_RANGES = 4
_INSIDE = (0.35, 0.7)
"""How far into each range, on a scale of ratios, the model is also read."""


class SymbolicSizes:
    def __init__(self, path: Path, inputs: Sequence[onnx.ValueInfoProto], dims: Dims) -> None:
        self._path, self._inputs = path, inputs
        self.axes: dict[str, tuple[str, int]] = {}
        """For each name, the first input that has it, and on which axis."""
        for value in inputs:
            for axis, name in enumerate(self._names(value)):
                if isinstance(name, str):
                    self.axes.setdefault(name, (value.name, axis))
        self._formulas: dict[str, Index] = {}
        """The sizes that follow from others, such as a mask's `past + sequence`."""
        self.choices: dict[str, list[Index]] = {}
        """The values and ranges of each size that is no formula."""
        self.given = {name: _listed(given) for name, given in in_case_of(self.axes, dims).items()}
        self._choose(self.given)

    def _names(self, value: onnx.ValueInfoProto) -> list[int | str]:
        """An open size that has no name is given its input's, with its axis."""
        dims = value.type.tensor_type.shape.dim
        if any(isinstance(name, bytes) for name in (value.name, *(dim.dim_param for dim in dims))):
            raise InputError(f"{self._path} has a damaged name; copy or export it again")  # It is not UTF-8.
        return [
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"{value.name}:{axis}"
            for axis, dim in enumerate(dims)
        ]

    def _choose(self, dims: Mapping[str, Sequence[Any]]) -> None:
        for name in dims:
            if name not in self.axes:
                has = f"it has {', '.join(self.axes)}" if self.axes else "all its sizes are fixed"
                raise InputError(f"{self._path} has no symbolic size {name!r}; {suggestion(name, self.axes) or has}")
        formulas = {name: str(own[0]) for name, own in dims.items() if len(own) == 1 and _is_formula(own[0])}
        formulas |= {name: name for name in self.axes if name not in dims and _is_formula(name)}
        plain = [Variable(name) for name in self.axes if name.isidentifier() and formulas.get(name, name) == name]
        for name, text in formulas.items():
            with contextlib.suppress(ValueError):
                self._formulas[name] = parse_index(text.replace("//", "/"), [one for one in plain if one.name != name])
        if missing := [name for name in self.axes if name not in dims and name not in self._formulas]:
            example = " ".join(f"--dim {name}={_usual_size(name)}" for name in missing)
            raise InputError(f"{self._path} leaves {' and '.join(missing)} open; give each a size, as in {example}")
        for name in (name for name in dims if name not in self._formulas):
            read = (read_size_or_range(name, one) if isinstance(one, str) else one for one in dims[name])
            self.choices[name] = list(dict.fromkeys(size_or_range(name, one, name, least=0) for one in read))
        if sum(not all(isinstance(one, int) for one in own) for own in self.choices.values()) > _MAX_RANGES:
            raise InputError(f"more than {_MAX_RANGES} sizes have ranges; give the others one number each")
        if not 0 < (count := math.prod(map(len, self.choices.values()))) <= _MAX_COMBINATIONS:
            raise InputError(f"these sizes make {count:,} combinations; give 1 to {_MAX_COMBINATIONS}")

    def combinations(self) -> list[dict[str, Index]]:
        return [dict(zip(self.choices, sizes, strict=True)) for sizes in itertools.product(*self.choices.values())]

    def completed(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Adds the sizes that are formulas of the given ones."""
        return {**sizes, **{name: bounds(substitute(formula, sizes))[0] for name, formula in self._formulas.items()}}

    def inputs_at(self, sizes: Mapping[str, int]) -> dict[str, Tensor]:
        def tensor(value: onnx.ValueInfoProto) -> Tensor:
            dims = tuple(sizes[one] if isinstance(one, str) else one for one in self._names(value))
            return Tensor(dims if value.type.tensor_type.HasField("shape") else None, value.type.tensor_type.elem_type)

        return {value.name: tensor(value) for value in self._inputs}


def corners_of(combination: Mapping[str, Index]) -> list[dict[str, int]]:
    """Lists the corners of the ranges. The last has every size at its upper end."""
    ends = (dict.fromkeys(bounds(size)) for size in combination.values())
    return [dict(zip(combination, corner, strict=True)) for corner in itertools.product(*ends)]


def points_inside(combination: Mapping[str, Index]) -> list[dict[str, int]]:
    """Picks points inside the ranges. Odd and unequal sizes show what holds only at the corners."""
    points: list[dict[str, int]] = []
    for share in _INSIDE:
        point: dict[str, int] = {}
        for name, (low, high) in zip(combination, map(bounds, combination.values()), strict=True):
            size = round(max(low, 1) ** (1 - share) * high**share) | 1
            point[name] = min(size + 2 if size in point.values() else size, high)
        points += [point] if point not in (*corners_of(combination), *points) else []
    return points


def _listed(given: object) -> list[Any]:
    """A `range` with a step is a list of sizes."""
    one = isinstance(given, str) or (isinstance(given, range) and given.step == 1)
    return list(given) if isinstance(given, Iterable) and not one else [given]


def _is_formula(given: object) -> bool:
    return isinstance(given, str) and any(map(str.isalpha, given))


def _usual_size(name: str) -> int:
    return 1 if "batch" in name.lower() else 128
