"""Turns PyTorch's graph, at one call's sizes, into nodes."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tunefarm.core.graph.nodes import Node
from tunefarm.core.workload import Array
from tunefarm.pytorch.sizes import Sizes, example_of

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
_PERHAPS_IDLE = ("contiguous", "clone", "detach", "to", "type", "type_as", "float", "half", "expand")
_PLAIN = {
    **dict.fromkeys(("matmul", "mm", "bmm"), ("matmul", 2)),
    **dict.fromkeys(("truediv", "div"), ("div", 2)),
    **{name: (name, 2) for name in ("add", "sub", "mul", "pow")},
    **{name: (name, 1) for name in ("tanh", "erf", "isnan")},
    "where": ("where", 3),
}
_IN_PLACE = re.compile(
    r"i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift|matmul)|(?!(?:and|or|not)_)(\w+)_"
)
_RESIZING = ("t", "transpose", "swapaxes", "squeeze", "unsqueeze", "resize", "resize_as", "as_strided", "set", "detach")
_FRESH = ("matmul", "einsum", "add", "sub", "mul", "div", "relu", "gelu", "gelu_tanh", "layernorm", "softmax")
_UNCERTAIN = re.compile("rand|dropout|bernoulli|normal|multinomial|poisson|empty")


class Lowering:
    def __init__(self, graph: fx.Graph, sizes: Sizes) -> None:
        self._sizes, self._after_effect = sizes, False
        self.nodes: list[Node] = []
        self._of: dict[fx.Node, Node] = {}
        self._values: dict[fx.Node, Any] = {}
        for source in graph.nodes:
            if sizes.of(example_of(source)) is None:
                self.nodes.append(self._lower(source))
        if any(node.op == "effect" and node.label.rstrip("_") in _RESIZING for node in self.nodes):
            for node in self.nodes:
                node.refusal = "the graph changes a tensor's shape in place"

    def _lower(self, source: fx.Node) -> Node:
        example, name = example_of(source), _name_of(source)
        node = Node("other", [self._of[one] for one in source.all_input_nodes if one in self._of], origin=source)
        self._of[source] = node
        if isinstance(example, torch.Tensor):
            node.shape, node.dtype = self._sizes.of(example.shape), str(example.dtype).removeprefix("torch.")
            node.refusal = _refusal(example, source.op == "placeholder")
        if source.op in ("placeholder", "get_attr", "output"):
            node.op = "output" if source.op == "output" else "given"
            node.weight = isinstance(example, torch.nn.Parameter) or "_dynamo_static_input_type" in source.meta.get(
                "tensor_dict", ()
            )
            return node
        node.label, (args, kwargs) = name or str(source.target), self._sizes.fixed((source.args, source.kwargs))
        if name and not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        changes = _IN_PLACE.fullmatch(name)
        flagged = kwargs.get("inplace") or (
            name not in ("dropout", "to") and args[-1:] == (True,) and _is_functional(source)
        )
        if (
            node.shape is not None
            and name
            and "out" not in kwargs
            and (not (changes or flagged) or self._is_fresh(args[0] if args else None))
        ):
            method = changes[1] or changes[2] if changes else name
            try:
                self._recognise(node, method, args, dict(kwargs))
            except (TypeError, LookupError, ValueError, ZeroDivisionError):  # Arguments of a form that no kernel takes.
                node.op = "other"
        if node.op == "other" and (changes or flagged or not name or example is None or "out" in kwargs):
            node.op, self._after_effect = "effect", True
        node.known = functools.partial(self._known, source)
        if node.shape == () and len(source.users) == 1 and not node.inputs and (value := node.known()) is not None:
            node.op, node.number = "given", float(value)
        return node

    def _is_fresh(self, source: Any) -> bool:
        """Whether nothing else can see the tensor, so that changing it in place is the same as making another."""
        node = self._of.get(source) if isinstance(source, fx.Node) and len(source.users) == 1 else None
        if node and node.op in ("identity", "reshape"):
            return self._is_fresh(node.inputs[0].origin)
        return bool(node and node.op in _FRESH)

    def _recognise(self, node: Node, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def become(op: str, *inputs: Any, **attributes: Any) -> None:
            node.inputs, node.op, node.attributes = (
                [self._input(one) for one in inputs if one is not None],
                op,
                attributes,
            )

        if (
            name in _PLAIN
            and not kwargs
            and len(args) == _PLAIN[name][1]
            and (name != "where" or node.origin.op != "call_method")
        ):
            become(_PLAIN[name][0], *args)
        elif name in (*_RESHAPES, *_PERHAPS_IDLE, "getitem") and args:
            x = self._input(args[0])
            if name == "getitem" and not all(
                one is None or one is ... or isinstance(one, slice) for one in _listed(args[1])
            ):
                return
            if (
                x.shape is not None
                and x.count == node.count
                and example_of(args[0]).device == example_of(node.origin).device
            ):
                same = "identity" if x.shape == node.shape else "reshape"
                if x.dtype == node.dtype or (same == "identity" and name in _PERHAPS_IDLE):
                    become(same if x.dtype == node.dtype else "cast", x)
        elif order := _order_of(name, args, kwargs, len(node.sizes)):
            become("transpose", args[0], order=order)
        elif method := getattr(self, f"_as_{name}", None):
            method(node, become, *args, **kwargs)

    def _as_dropout(
        self,
        node: Node,
        become: Callable[..., None],
        input: Any,
        p: Any = 0.5,
        training: Any = True,
        inplace: Any = False,
    ) -> None:
        if training is False or p == 0:
            become("identity", input)

    def _as_relu(self, node: Node, become: Callable[..., None], input: Any, inplace: Any = False) -> None:
        become("relu", input)

    def _as_gelu(self, node: Node, become: Callable[..., None], input: Any, approximate: str = "none") -> None:
        become("gelu_tanh" if approximate == "tanh" else "gelu", input)

    def _as_masked_fill(self, node: Node, become: Callable[..., None], input: Any, mask: Any, value: Any) -> None:
        become("where", mask, value, input)

    def _as_einsum(self, node: Node, become: Callable[..., None], equation: Any, *operands: Any) -> None:
        if isinstance(equation, str) and len(both := _listed(operands[0]) if len(operands) == 1 else operands) == 2:
            become("einsum", *both, equation=equation)

    def _as_linear(self, node: Node, become: Callable[..., None], input: Any, weight: Any, bias: Any = None) -> None:
        matrix = self._input(weight)
        if len(matrix.sizes) == 2:
            self.nodes.append(Node("transpose", [matrix], matrix.sizes[::-1], matrix.dtype, {"order": (1, 0)}))
            self._as_addmm(node, become, bias, input, self.nodes[-1])

    def _as_addmm(self, node: Node, become: Callable[..., None], input: Any, mat1: Any, mat2: Any) -> None:
        become("matmul", mat1, mat2)
        if input is not None:
            self.nodes.append(
                Node("matmul", node.inputs, node.shape, node.dtype, label=node.label, refusal=node.refusal)
            )
            become("add", self.nodes[-1], input)
            node.label = ""

    def _as_softmax(
        self,
        node: Node,
        become: Callable[..., None],
        input: Any,
        dim: Any = None,
        _stacklevel: Any = 3,
        dtype: Any = None,
    ) -> None:
        become("softmax", input)
        node.refusal = node.refusal or "it is not along the last axis" * (dim not in (-1, len(node.sizes) - 1))

    def _as_layer_norm(
        self,
        node: Node,
        become: Callable[..., None],
        input: Any,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: Any = 1e-5,
    ) -> None:
        become("layernorm", input, weight, bias, eps=eps)

    def _as_scaled_dot_product_attention(
        self,
        node: Node,
        become: Callable[..., None],
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: Any = 0.0,
        is_causal: Any = False,
        scale: Any = None,
        enable_gqa: Any = False,
    ) -> None:
        become("attention", query, key, value, attn_mask, scale=scale, causal=is_causal)
        plain = dropout_p == 0 and isinstance(is_causal, bool) and (scale is None or isinstance(scale, int | float))
        node.refusal = node.refusal or "it has dropout, or options that vary" * (not plain or scale == 0)

    def _input(self, value: Any) -> Node:
        if isinstance(value, int | float):
            self.nodes.append(Node("given", shape=(), number=float(value)))
            return self.nodes[-1]
        return value if isinstance(value, Node) else self._of[value]

    def _known(self, source: fx.Node) -> Array | None:
        """Masks are often built from sizes alone. Where anything is changed in place, none is trusted."""
        value = None if self._after_effect else self._evaluate(source)
        return value.cpu().double().numpy() if isinstance(value, torch.Tensor) and not value.is_complex() else None

    def _evaluate(self, source: fx.Node) -> Any:
        needed, waiting = set(), [source]
        while waiting:
            if (one := waiting.pop()) not in needed and one in self._of:
                if one.op not in ("call_function", "call_method") or _UNCERTAIN.search(self._of[one].label):
                    return None
                needed.add(one)
                waiting += one.all_input_nodes
        for one in sorted(needed - self._values.keys()):
            args, kwargs = fx.map_arg(self._sizes.fixed((one.args, one.kwargs)), self._values.__getitem__)
            function = one.target if callable(one.target) else getattr(type(args[0]), one.target)
            self._values[one] = function(*args, **kwargs)
        return self._values[source]


def _name_of(source: fx.Node) -> str:
    """Empty for what is not PyTorch's or Python's own, and so might do anything."""
    target = source.target
    if source.op != "call_function":
        return str(target) if source.op == "call_method" else ""
    module = getattr(target, "__module__", None) or "torch"
    own = module.partition(".")[0] in ("torch", "_operator", "builtins", "math") and not re.match(
        r"torch\._?ops", module
    )
    return getattr(target, "__name__", "") if own else ""


def _is_functional(source: fx.Node) -> bool:
    """These may take `inplace` as their last argument."""
    return "inplace" in getattr(getattr(source.target, "__code__", None), "co_varnames", ())


def _refusal(example: torch.Tensor, given: bool) -> str:
    if example.requires_grad and not given:
        return "it needs a gradient (for inference, use torch.no_grad())"
    if example.device.type not in ("cpu", "cuda") or example.layout != torch.strided or example.is_nested:
        return "it is not a dense tensor on a CPU or a CUDA device"
    return "" if isinstance(example, torch._subclasses.FakeTensor) else "it is a subclass of Tensor"


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _order_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], rank: int) -> tuple[int, ...] | None:
    order, given = list(range(rank)), [*args[1:], *kwargs.values()]
    if name == "t" or (name == "getattr" and given == ["T"]):
        return tuple(order[::-1])
    if name == "permute":
        return tuple(axis % rank for axis in (_listed(given[0]) if len(given) == 1 else given))
    if name in ("transpose", "swapaxes") or (name == "getattr" and given == ["mT"]):
        one, other = (-1, -2) if name == "getattr" else given
        order[one], order[other] = order[other], order[one]
        return tuple(order)
    return None
