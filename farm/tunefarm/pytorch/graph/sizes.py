"""Gives a graph's symbolic sizes the values of one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tunefarm.runtime.torch_tensors import is_dense

Factors = Sequence[int]
"""What a plan needs to know of one call's sizes. For a plan of fixed sizes it is empty."""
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

    @property
    def listed(self) -> list[Any]:
        """The symbolic sizes whose values `read` gives, in the same order."""
        return [*self._numbers.values(), *self._items.values(), *(one for own in self._tensors.values() for one in own)]

    def bind(self, values: Sequence[Any]) -> "Sizes":
        pairs = zip(self.listed, values, strict=True)
        return Sizes({one.node.expr: value for one, value in pairs if isinstance(one, _SYMBOLIC)})


class Sizes:
    """A graph's sizes at one call. `RangedSizes` stands for many calls."""

    ranged = False

    def __init__(self, bound: dict[Any, Any]) -> None:
        self.known = {expression: value for expression, value in bound.items() if not expression.is_number}
        self._evaluated: dict[Any, Any] = {}

    @property
    def current(self) -> "Sizes":
        """The sizes of the call that is being planned."""
        return self

    def varies(self, node: fx.Node) -> bool:
        """Whether it works out a size that differs from call to call."""
        return False

    def reader(self, size: int) -> Callable[[Factors], int]:
        """Gives, in any call, a size that `of` has given, or a product of such."""
        return lambda _: size

    def node_reader(self, node: fx.Node) -> Callable[[Factors], Any]:
        """Gives the value of a node that only works out sizes."""
        value = self.of(example_of(node))
        return lambda _: value

    def shape_reader(self, shape: Sequence[int]) -> Callable[[Factors], Sequence[int]]:
        return lambda _: shape

    def of(self, value: Any) -> Any:
        """A number or a tuple of them, with no symbol left. None for anything else."""
        if isinstance(value, tuple):
            parts = tuple(map(self.of, value))
            return None if None in parts or not (parts or isinstance(value, torch.Size)) else parts
        if not isinstance(value, _SYMBOLIC):
            return value if isinstance(value, int | float) else None
        if (expression := value.node.expr) not in self._evaluated:
            result = self.known[expression] if expression in self.known else expression.subs(self.known)
            if not getattr(result, "free_symbols", ()):
                self._evaluated[expression] = (int if isinstance(value, torch.SymInt) else float)(result)
            else:
                self._evaluated[expression] = self._symbolic_size(result) if isinstance(value, torch.SymInt) else None
        return self._evaluated[expression]

    def _symbolic_size(self, expression: Any) -> int | None:
        """What `of` gives for a size that still has symbols."""
        return None

    def strides(self, node: fx.Node) -> tuple[int, ...] | None:
        example = example_of(node)
        found: tuple[int, ...] | None = self.of(example.stride()) if example.dim() else ()
        return found

    def tensors_read(self, node: fx.Node) -> list[fx.Node]:
        """Its inputs, without those that only work out sizes."""
        return [one for one in node.all_input_nodes if self.of(example_of(one)) is None]

    def fixed(self, arguments: Any) -> Any:
        """Puts numbers in the place of the nodes that only work out sizes, unless those vary."""
        return fx.map_arg(
            arguments, lambda node: node if (value := self.of(example_of(node))) is None or self.varies(node) else value
        )
