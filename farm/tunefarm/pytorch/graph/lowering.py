"""Turns the functionalised ATen graph, at one call's sizes, into the nodes on which patterns match."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.graph.nodes import NOT_LAST_AXIS, VIEWS, Node
from tunefarm.pytorch.devices import KERNEL_DEVICES
from tunefarm.pytorch.graph.batch_axes import restore_batch_axes
from tunefarm.pytorch.graph.constant_folding import KNOWN_NAMESPACES, KnownValues
from tunefarm.pytorch.graph.flops import flops_of, name_of
from tunefarm.pytorch.graph.sizes import Sizes, example_of

Arguments = Mapping[str, Any]
"""An operator's arguments, by the names in its schema and with its defaults."""

_SAME_OP = {
    **dict.fromkeys(("mm", "bmm", "mv"), "matmul"),
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "where")},
    **{name: name for name in ("relu", "silu", "sigmoid", "tanh", "erf", "isnan", "sqrt", "rsqrt", "reciprocal")},
    "neg": "negate",
}
_ATEN_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")
_MAYBE_NOOP = ("clone", "alias", "detach", "slice", "expand", "_to_copy", "convert_element_type")
_ATTENTIONS = tuple(
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
)
_STATISTICS = {"mean": "running_mean", "variance": "running_var", "scale": "weight", "shift": "bias"}
_NORMS = {"native_layer_norm": "layernorm", "_fused_rms_norm": "rmsnorm"}


class Lowering:
    def __init__(self, graph: fx.Graph, sizes: Sizes, weights: Collection[fx.Node], known: KnownValues) -> None:
        self._sizes, self._weights, self._known = sizes, weights, known
        self.nodes: list[Node] = []
        self._of: dict[fx.Node, Node] = {}
        self._rules: dict[str, Callable[[Node, Arguments], None]] = {
            **dict.fromkeys(_SAME_OP, self._same),
            **dict.fromkeys(_ATEN_RESHAPES, self._reshape),
            **dict.fromkeys(_MAYBE_NOOP, self._maybe_noop),
            **dict.fromkeys(("t", "transpose", "permute"), self._transpose),
            **dict.fromkeys(("addmm", "addmv", "baddbmm"), self._biased_product),
            **dict.fromkeys(("_softmax", "_safe_softmax"), self._softmax),
            **dict.fromkeys(_ATTENTIONS, self._attention),
            "quantized_matmul": self._quantized_product,
            "convolution": self._convolution,
            **dict.fromkeys(("_native_batch_norm_legit_no_training", "_batch_norm_no_update"), self._batch_norm),
            "cat": self._join,
            "gelu": self._gelu,
            "masked_fill": self._masked_fill,
            "mean": self._mean,
            **dict.fromkeys(_NORMS, self._norm),
        }
        for source in graph.nodes:
            if sizes.of(example_of(source)) is None or source.op == "output":
                self._of[source] = self._lower(source)
                self.nodes.append(self._of[source])

    def _lower(self, source: fx.Node) -> Node:
        node = Node("other", [self._of[one] for one in source.all_input_nodes if one in self._of], origin=source)
        if isinstance(example := example_of(source), torch.Tensor):
            node.shape, node.dtype = self._sizes.of(example.shape), str(example.dtype).removeprefix("torch.")
            node.known = functools.partial(self._known.of, source)
            if example.device.type not in KERNEL_DEVICES:
                node.refusal = "it is not on a CPU or a CUDA device"
        if node.shape == () and (value := node.known()) is not None:
            return replace(node, op="given", inputs=[], number=float(value))
        if source.op in ("placeholder", "get_attr"):
            return replace(node, op="given", weight=source in self._weights)
        if source.op == "output" or name_of(source) == "copy_":  # The graph ends by writing to the inputs it changes.
            return replace(node, op="output")
        operator = _operator_of(source)
        if name_of(operator) != "getitem" and not _has_one_result_in_use(source):
            node.label, node.flops = name_of(operator), flops_of(operator, self._sizes.current)
        arguments = self._arguments(operator)
        if node.shape is not None and arguments is not None and (rule := self._rules.get(node.label)):
            rule(node, arguments)
        return node

    def _arguments(self, source: fx.Node) -> Arguments | None:
        """Binds an operator's arguments to its schema. Returns None for one that is neither PyTorch's own nor ours."""
        if getattr(source.target, "namespace", "") not in KNOWN_NAMESPACES:
            return None
        args, kwargs = self._sizes.fixed((source.args, source.kwargs))
        schema = source.target._schema.arguments  # type: ignore[union-attr]
        given = {one.name: value for one, value in zip(schema, args, strict=False)} | kwargs
        return {one.name: given.get(one.name, one.default_value) for one in schema}

    def _set_op(self, node: Node, op: str, *inputs: Any, **attributes: Any) -> None:
        """Gives the node an op and inputs. It stays as it is if some input is neither a tensor nor a real number."""
        if all(isinstance(one, int | float | fx.Node | Node) for one in inputs):
            node.op, node.inputs, node.attributes = op, [self._input(one) for one in inputs], attributes

    def _input(self, value: float | fx.Node | Node) -> Node:
        if isinstance(value, int | float):
            return self._added(Node("given", shape=(), number=float(value)))
        if isinstance(value, fx.Node) and value not in self._of:  # It is a size that varies.
            return self._added(Node("given", shape=()))
        return value if isinstance(value, Node) else self._of[value]

    def _added(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def _same(self, node: Node, arguments: Arguments) -> None:
        inputs = dict(arguments)
        if inputs.pop("alpha", 1) == 1 and inputs.pop("rounding_mode", None) is None:
            self._set_op(node, _SAME_OP[node.label], *inputs.values())

    def _reshape(self, node: Node, arguments: Arguments) -> None:
        x = self._of[arguments["self"]]
        # A view may also read the bytes as another type, or cut a size that varies in a way that no pattern can follow.
        if x.shape is not None and (x.dtype, x.count) == (node.dtype, node.count):
            self._set_op(node, "identity" if x.shape == node.shape else "reshape", x)
            restore_batch_axes(node, self._added)

    def _maybe_noop(self, node: Node, arguments: Arguments) -> None:
        x = self._of[next(iter(arguments.values()))]
        if x.shape is None or example_of(x.origin).device != example_of(node.origin).device:
            return
        if x.shape == node.shape:
            self._set_op(node, "identity" if x.dtype == node.dtype else "cast", x)
            if node.op == "cast":
                self._cast_weight_first(node)
        elif node.label == "expand":
            self._set_op(node, "reshape" if x.count == node.count else "expand", x)
        elif node.label == "slice" and x.sizes[:-1] == node.sizes[:-1] and arguments["step"] == 1:
            start = arguments["start"] or 0
            self._set_op(node, "slice", x, start=start + x.sizes[-1] if isinstance(start, int) and start < 0 else start)

    def _join(self, node: Node, arguments: Arguments) -> None:
        if arguments["dim"] in (-1, len(node.sizes) - 1):
            self._set_op(node, "join", *arguments["tensors"])

    def _cast_weight_first(self, node: Node) -> None:
        """A weight's cast, such as autocast makes, is a weight too. Any views of the weight move after the cast."""
        views, root = list[Node](), node.inputs[0]
        while root.op in VIEWS:
            views.append(root)
            root = root.inputs[0]
        if not (root.op == "given" and root.weight):
            return
        node.label, node.flops, node.weight = "", 0, not views
        if views:
            last = self._added(Node("cast", [root], root.shape, node.dtype, weight=True))
            for view in reversed(views[1:]):
                last = self._added(Node(view.op, [last], view.shape, node.dtype, view.attributes))
            self._set_op(node, views[0].op, last, **views[0].attributes)

    def _transpose(self, node: Node, arguments: Arguments) -> None:
        if not (rank := len(node.sizes)):
            return
        order = [axis % rank for axis in arguments.get("dims", range(rank))]
        if node.label != "permute":
            one, other = arguments.get("dim0", 0), arguments.get("dim1", -1)
            order[one], order[other] = order[other], order[one]
        self._set_op(node, "transpose", arguments["self"], order=tuple(order))

    def _biased_product(self, node: Node, arguments: Arguments) -> None:
        if (arguments["alpha"], arguments["beta"]) != (1, 1) or "out_dtype" in arguments:
            node.refusal = "it has an alpha, a beta or another type for its result"
            return
        bias, a, b = (self._of[one] for one in list(arguments.values())[:3])
        product = self._added(replace(node, op="matmul", inputs=[a, b], origin=None, known=lambda: None))
        node.op, node.inputs, node.label, node.flops = "add", [product, bias], "", 0

    def _quantized_product(self, node: Node, arguments: Arguments) -> None:
        kept = {"weights": f"int{arguments['bits']}", "group": arguments["group"]}
        self._set_op(node, "quantized_matmul", arguments["x"], arguments["weight"], **kept)

    def _convolution(self, node: Node, arguments: Arguments) -> None:
        steps = {name: list(arguments[name]) for name in ("stride", "padding", "dilation")}
        tensors = [arguments[name] for name in ("input", "weight", "bias") if arguments[name]]
        self._set_op(node, "convolution", *tensors, **steps, groups=arguments["groups"])
        if arguments["transposed"]:
            node.refusal = "it is transposed"
        elif any(isinstance(one, fx.Node) for own in steps.values() for one in own) or isinstance(
            arguments["groups"], fx.Node
        ):
            node.refusal = "its stride, its padding or its groups vary"

    def _batch_norm(self, node: Node, arguments: Arguments) -> None:
        given = {ours: arguments[theirs] for ours, theirs in _STATISTICS.items() if arguments[theirs]}
        if isinstance(eps := arguments["eps"], float):
            self._set_op(node, "batchnorm", arguments["input"], *given.values(), names=tuple(given), eps=eps)

    def _gelu(self, node: Node, arguments: Arguments) -> None:
        self._set_op(node, "gelu_tanh" if arguments["approximate"] == "tanh" else "gelu", arguments["self"])

    def _masked_fill(self, node: Node, arguments: Arguments) -> None:
        self._set_op(node, "where", arguments["mask"], arguments["value"], arguments["self"])

    def _softmax(self, node: Node, arguments: Arguments) -> None:
        self._set_op(node, "softmax", arguments["self"], safe=node.label == "_safe_softmax")
        if arguments["dim"] not in (-1, len(node.sizes) - 1):
            node.refusal = NOT_LAST_AXIS

    def _mean(self, node: Node, arguments: Arguments) -> None:
        last = arguments.get("keepdim") and list(arguments["dim"] or ()) in ([-1], [len(node.sizes) - 1])
        if last and arguments["dtype"] is None:
            self._set_op(node, "mean", arguments["self"])

    def _norm(self, node: Node, arguments: Arguments) -> None:
        vectors = [arguments[name] for name in ("weight", "bias") if arguments.get(name)]
        eps = FLOAT32.epsilon if arguments["eps"] is None else arguments["eps"]
        self._set_op(node, _NORMS[node.label], arguments["input"], *vectors, eps=eps)
        if len(arguments["normalized_shape"]) != 1 or isinstance(arguments["eps"], fx.Node):
            node.refusal = NOT_LAST_AXIS

    def _attention(self, node: Node, arguments: Arguments) -> None:
        names = ("query", "key", "value", "attn_mask", "attn_bias")
        tensors, scale = [arguments[name] for name in names if arguments.get(name)], arguments["scale"]
        self._set_op(node, "attention", *tensors, scale=scale, causal=arguments["is_causal"])
        if arguments["dropout_p"] != 0 or scale == 0 or isinstance(scale, fx.Node):
            node.refusal = "it has dropout, or a scale that is 0 or varies"


def _has_one_result_in_use(source: fx.Node) -> bool:
    """Norms and attention also return statistics, which inference ignores."""
    users = list(source.users)
    return len(users) == 1 and name_of(users[0]) == "getitem" and users[0].args[1:] == (0,)


def _operator_of(source: fx.Node) -> fx.Node:
    """The node that picks an operator's first result stands for the operator, if nothing uses the others."""
    before = source.args[0] if name_of(source) == "getitem" else None
    return before if isinstance(before, fx.Node) and _has_one_result_in_use(before) else source
