"""Elementwise trees: float32 arithmetic on one value, defined once and printed for numpy, C and CUDA."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeAlias, TypeVar

Result = TypeVar("Result")
Tree: TypeAlias = "Node | float"


class Op(Enum):
    """Each printer has every one of these."""

    ADD = auto()
    MULTIPLY = auto()
    RELU = auto()
    """A NaN stays one."""
    SIGMOID = auto()
    NORMAL_CDF = auto()


_TRANSCENDENTAL = (Op.SIGMOID, Op.NORMAL_CDF)


class Node:
    def __add__(self, other: Tree) -> "Node":
        return Apply(Op.ADD, (self, other))

    def __radd__(self, other: float) -> "Node":
        return Apply(Op.ADD, (other, self))

    def __mul__(self, other: Tree) -> "Node":
        return Apply(Op.MULTIPLY, (self, other))

    def __rmul__(self, other: float) -> "Node":
        return Apply(Op.MULTIPLY, (other, self))


@dataclass(frozen=True)
class Input(Node):
    """The element that the kernel's argument of this name has at the same place. With no name, the value itself."""

    name: str


@dataclass(frozen=True)
class Apply(Node):
    op: Op
    arguments: tuple[Tree, ...]


X = Input("")


def relu(x: Node) -> Node:
    return Apply(Op.RELU, (x,))


def sigmoid(x: Node) -> Node:
    return Apply(Op.SIGMOID, (x,))


def normal_cdf(x: Node) -> Node:
    return Apply(Op.NORMAL_CDF, (x,))


def _nodes(tree: Tree) -> Iterator[Tree]:
    yield tree
    for argument in tree.arguments if isinstance(tree, Apply) else ():
        yield from _nodes(argument)


def operands_of(tree: Tree) -> list[str]:
    """The arguments that it reads."""
    return list(dict.fromkeys(node.name for node in _nodes(tree) if isinstance(node, Input) and node.name))


def is_transcendental(tree: Tree) -> bool:
    """Whether its code is long, and its result only an approximation."""
    return any(isinstance(node, Apply) and node.op in _TRANSCENDENTAL for node in _nodes(tree))


@dataclass(frozen=True)
class Printer(Generic[Result]):
    """What a constant and each op become in one language."""

    constant: Callable[[float], Result]
    ops: Mapping[Op, Callable[..., Result]]

    def __post_init__(self) -> None:
        if missing := [op.name for op in Op if op not in self.ops]:
            raise NotImplementedError(f"this printer lacks {', '.join(missing)}")

    def __call__(self, tree: Tree, x: Result, operands: Mapping[str, Result] | None = None) -> Result:
        if isinstance(tree, Node):
            if isinstance(tree, Apply):
                return self.ops[tree.op](*(self(one, x, operands) for one in tree.arguments))
            assert isinstance(tree, Input)
            return (operands or {})[tree.name] if tree.name else x
        return self.constant(tree)
