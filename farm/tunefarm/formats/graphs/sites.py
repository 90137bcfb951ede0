"""Divides a graph among kernels, and says what is left."""

import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.graph.nodes import VIEWS, Node, NotTakenError, Operand, Site, linked
from tunefarm.core.network import LeftOut, Network
from tunefarm.core.operators.attention.pattern import attention_of, operator_parts, spelt_out_parts
from tunefarm.core.operators.contraction.pattern import contraction_at
from tunefarm.core.operators.rows.workload import layernorm, softmax
from tunefarm.core.workload import ITEM_BYTES, Workload

Options = dict[str, Any]
Left = Counter[tuple[str, str]]
"""By operator and reason."""
_Finder = Callable[[Node, Collection[Node], Callable[[Node], Options]], Site]


def find_sites(graph: Sequence[Node], options: Callable[[Node], Options]) -> tuple[list[Site], Left]:
    """`options` gives the dtype and the threads of the workload for a node."""
    nodes, taken, sites, reasons = linked(graph), set[Node](), [], {}
    effects = [node.position for node in nodes if node.op == "effect"]
    for ops, find in _FINDERS:
        for node in (node for node in nodes if node.op in ops and node not in taken):
            try:
                _check(node)
                site = find(node, taken, options)
                for one in site.covered:
                    _check(one)
                first = min(one.position for one in site.covered)
                if bisect.bisect(effects, first) != bisect.bisect(effects, site.result.position):
                    raise NotTakenError("a tensor may be changed in place midway")
            except (NotTakenError, InputError) as error:
                reasons[node] = str(error).partition(";")[0]
            else:
                sites.append(site)
                taken.update(site.covered)
    left = Counter(
        (node.label, reasons.get(node) or node.refusal or "there is no kernel for it")
        for node in nodes
        if node not in taken and node.label and node.op not in (*VIEWS, "given", "output")
    )
    return sorted(sites, key=lambda site: site.result.position), left


def network_of(sites: Iterable[Site], left: Left) -> Network:
    counts = Counter[Workload](site.workload.simplified() for site in sites)
    heaviest_first = sorted(counts, key=lambda workload: -workload.flops * counts[workload])
    left_out = [LeftOut(*kind, count) for kind, count in sorted(left.items())]
    return Network({workload: counts[workload] for workload in heaviest_first}, left_out)


def _check(node: Node) -> None:
    if node.refusal:
        raise NotTakenError(node.refusal)
    if any(one.shape is None or not one.count for one in (node, *node.inputs)):
        raise NotTakenError("it has a shape that is empty, or not known until the model runs")
    if node.dtype not in ITEM_BYTES and node.op != "isnan":
        raise NotTakenError(f"it is {node.dtype}")


def _attention(node: Node, taken: Collection[Node], options: Callable[[Node], Options]) -> Site:
    parts = operator_parts(node) if node.op == "attention" else spelt_out_parts(node)
    if parts is None:
        raise NotTakenError
    return attention_of(parts, taken, options(parts.result))


def _rows(node: Node) -> tuple[int, int]:
    if not node.sizes or any(one.dtype != node.dtype for one in node.inputs):
        raise NotTakenError("its tensors differ in type, or have no rows")
    return node.count // node.sizes[-1], node.sizes[-1]


def _softmax(node: Node, _: Collection[Node], options: Callable[[Node], Options]) -> Site:
    return Site(softmax(*_rows(node), **options(node)), [Operand(node.inputs[0], _rows(node))], [node], node)


def _layernorm(node: Node, taken: Collection[Node], options: Callable[[Node], Options]) -> Site:
    """A residual goes here sooner than into the product before it, which is then the same as other products."""
    (x, *vectors), shape, covered = node.inputs, _rows(node), [node]
    if [one.sizes for one in vectors] != [shape[1:]] * 2:
        raise NotTakenError("it lacks a weight or a bias along the last axis")
    added = x.op == "add" and x.only_user and not x.refusal and x not in taken
    matrices = x.inputs if added and all((one.shape, one.dtype) == (x.shape, x.dtype) for one in x.inputs) else [x]
    workload = layernorm(*shape, eps=node.attributes["eps"], residual=len(matrices) > 1, **options(node))
    operands = [Operand(one, shape) for one in matrices]
    operands[1:1] = [Operand(one, shape[1:]) for one in vectors]
    return Site(workload, operands, covered + [x] * workload.residual, node)


_FINDERS: tuple[tuple[tuple[str, ...], _Finder], ...] = (
    (("attention", "softmax"), _attention),
    (("layernorm",), _layernorm),
    (("matmul", "einsum"), lambda node, taken, options: contraction_at(node, taken, options(node))),
    (("softmax",), _softmax),
)
