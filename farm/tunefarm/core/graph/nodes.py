"""A model's graph, with every shape known. No node changes a tensor in place.

| Op | Inputs | Attributes |
|---|---|---|
| identity | x | idle: it does not even copy |
| reshape, cast, expand | x | |
| transpose | x | order |
| matmul, einsum | a, b | equation |
| quantized_matmul | x, and a weight's integers | weights, group |
| convolution | x, filters and perhaps a bias | stride, padding, dilation, groups |
| batchnorm | x, and its statistics | names: as in `BatchNorm`; eps |
| add, sub, mul, div, pow, where | as in numpy | |
| relu, gelu, gelu_tanh, silu, sigmoid, erf, tanh, sqrt, rsqrt, reciprocal, isnan | x | |
| negate | x | |
| slice | x, along its last axis | start |
| join | tensors, along their last axis | |
| rotary | x, cos, sin | |
| softmax, mean | x, along its last axis | safe: a row of nothing but -inf gives zeros |
| layernorm | x, weight, bias | eps |
| rmsnorm | x, weight | eps |
| attention | q, k, v and perhaps a mask | scale, causal |
| given | none: an input, a weight or a number | |
| output, other | what it reads | |
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefarm.core.workload import Array, Workload

RESHAPES = ("identity", "reshape")
VIEWS = (*RESHAPES, "transpose")
CONVERSIONS = ("identity", "cast")
NOT_LAST_AXIS = "it is not along the last axis"


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: list["Node"] = field(default_factory=list)
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    """The framework's name for the operator."""
    origin: Any = None
    weight: bool = False
    """Whether it is the same in every run of the model, so that it may be packed once."""
    number: float | None = None
    """Its value, if it is one number that is known."""
    known: Callable[[], Array | None] = lambda: None
    """Its value, if that does not depend on the model's inputs."""
    refusal: str = ""
    """Why no kernel may compute it."""
    flops: int = 0
    """Its arithmetic, where the front end counts that."""
    ranged: bool = False
    """Whether the graph stands for a range of sizes. A match may then rely on nothing that holds only at these."""
    follows_inputs: bool = True
    """In a ranged graph, whether it depends on the model's inputs. If not, it may be broadcast over a larger batch."""
    users: list["Node"] = field(default_factory=list)
    position: int = 0

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.shape or ()

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.users[0].refusal else None

    def scaling(self) -> tuple["Node", float] | None:
        """Its input and the factor, if all it does is multiply by a number."""
        if self.op in ("mul", "div") and not self.refusal:
            x, factor = self.inputs[:: -1 if self.op == "mul" and self.inputs[0].number is not None else 1]
            if factor.number and math.isfinite(factor.number) and (x.shape, x.dtype) == (self.shape, self.dtype):
                return x, factor.number if self.op == "mul" else 1 / factor.number
        return None


def either_way(node: Node, op: str) -> list[tuple[Node, Node]]:
    """Its two inputs in both orders, if it is that op."""
    return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])] if node.op == op else []


def linked(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that the outputs need, each with its users and its position."""
    for node in nodes:
        node.users = []
    needed = []
    for position, node in reversed(list(enumerate(nodes))):
        if node.users or node.op == "output":
            node.position = position
            needed.append(node)
            for one in node.inputs:
                one.users.insert(0, node)
    return needed[::-1]


def mark_ranged(nodes: Sequence[Node]) -> None:
    for node in nodes:
        given = node.op == "given" and not node.weight and node.origin is not None and node.known() is None
        node.ranged, node.follows_inputs = True, given or any(one.follows_inputs for one in node.inputs)


@dataclass(frozen=True)
class Operand:
    """A kernel's argument is `source`, reshaped and then perhaps transposed."""

    source: Node
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None
    masking: tuple[float, float] | None = None
    """For a mask of booleans, what to add to a score where it is true, and where it is false."""
    repeats: int = 1
    """How many times the whole of it follows itself along its first axis."""


@dataclass(frozen=True)
class BatchNorm:
    """A batch norm that the front end must fold into a convolution's filters and bias, its operands 1 and 2."""

    tensors: Mapping[str, Node]
    """Its `mean` and `variance`, and those that there are of its `scale`, its `shift` and the convolution's `bias`."""
    eps: float


@dataclass(frozen=True, eq=False)
class Site:
    """Nodes that one kernel call can replace. Its output, perhaps transposed, and then reshaped, is `result`."""

    workload: Workload
    operands: Sequence[Operand]
    covered: Sequence[Node]
    result: Node
    order: tuple[int, ...] | None = None
    unflattened: tuple[int, ...] | None = None
    """The shape whose axes `order` counts, if it is not the output's own."""
    norm: BatchNorm | None = None

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.unflattened or self.workload.arguments[-1].shape


Options = Callable[[Node], dict[str, Any]]
"""Gives the dtype and the threads of the workload that would compute a node."""


class NotTakenError(Exception):
    """No kernel can replace a node. The message says why."""
