"""Gives a graph's symbolic sizes the values of one call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tunefarm.runtime.torch_tensors import is_dense

_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of its storage lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Symbols:
    """Where in a call's arguments each of a graph's symbols can be read."""

    def __init__(self, graph: fx.Graph) -> None:
        self._numbers: dict[int, Any] = {}
        self._items: dict[int, Any] = {}
        self._tensors: dict[int, tuple[Any, ...]] = {}
        inputs = graph.find_nodes(op="placeholder")
        passed_sizes = {one.node.expr for one in map(example_of, inputs) if isinstance(one, _SYMBOLIC)}
        for place, node in enumerate(inputs):
            example = example_of(node)
            if isinstance(example, _SYMBOLIC):
                self._numbers[place] = example
            elif isinstance(example, torch.Tensor) and is_dense(example):
                sizes = (*example.shape, *example.stride())
                if any(isinstance(size, _SYMBOLIC) and size.node.expr not in passed_sizes for size in sizes):
                    self._tensors[place] = sizes
                # Dynamo passes a float that may vary as a tensor.
                item = next((example_of(user) for user in node.users if user.target == "item"), None)
                passed = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
                if passed and isinstance(item, _SYMBOLIC):
                    self._items[place] = item

    def read(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return (
            *[arguments[place] for place in self._numbers],
            *[arguments[place].item() for place in self._items],
            *[size for place in self._tensors for size in (*arguments[place].shape, *arguments[place].stride())],
        )

    def floats(self, arguments: Sequence[Any]) -> dict[int, float]:
        """The model's floats that came as tensors, by their places among the arguments."""
        return {place: arguments[place].item() for place in self._items}

    def bind(self, values: Sequence[Any]) -> "Sizes":
        symbols = [
            *self._numbers.values(),
            *self._items.values(),
            *(one for own in self._tensors.values() for one in own),
        ]
        pairs = zip(symbols, values, strict=True)
        return Sizes({one.node.expr: value for one, value in pairs if isinstance(one, _SYMBOLIC)})


class Sizes:
    def __init__(self, bound: dict[Any, Any]) -> None:
        self._known = {expression: value for expression, value in bound.items() if not expression.is_number}
        self._worked_out: dict[Any, Any] = {}

    def of(self, value: Any) -> Any:
        """A number or a tuple of them, with no symbol left. None for anything else."""
        if isinstance(value, tuple):
            parts = tuple(map(self.of, value))
            return None if None in parts or not (parts or isinstance(value, torch.Size)) else parts
        if not isinstance(value, _SYMBOLIC):
            return value if isinstance(value, int | float) else None
        if (expression := value.node.expr) not in self._worked_out:
            result = self._known[expression] if expression in self._known else expression.subs(self._known)
            kind = int if isinstance(value, torch.SymInt) else float
            self._worked_out[expression] = None if getattr(result, "free_symbols", ()) else kind(result)
        return self._worked_out[expression]

    def strides(self, node: fx.Node) -> tuple[int, ...] | None:
        example = example_of(node)
        found: tuple[int, ...] | None = self.of(example.stride()) if example.dim() else ()
        return found

    def tensors_read(self, node: fx.Node) -> list[fx.Node]:
        """Its inputs, without those that only work out sizes."""
        return [one for one in node.all_input_nodes if self.of(example_of(one)) is None]

    def fixed(self, arguments: Any) -> Any:
        """With numbers in the place of the nodes that only work out sizes."""
        return fx.map_arg(arguments, lambda node: node if (value := self.of(example_of(node))) is None else value)
