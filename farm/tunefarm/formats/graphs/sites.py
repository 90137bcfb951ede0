"""Divides a graph among kernels, and says what is left."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from tunefarm.core.dtypes import STORAGE
from tunefarm.core.errors import InputError
from tunefarm.core.graph.nodes import VIEWS, Node, NotTakenError, Options, Site, linked, mark_ranged
from tunefarm.core.network import LeftOut, Network
from tunefarm.core.operators.attention.pattern import attention_at
from tunefarm.core.operators.contraction.pattern import contraction_at, quantized_at
from tunefarm.core.operators.convolution.pattern import convolution_at
from tunefarm.core.operators.rotary.pattern import fuse_rotaries, rotary_at
from tunefarm.core.operators.rows.pattern import fuse_norms, norm_at, softmax_at
from tunefarm.core.workload import Workload

Left = dict[Node, str]
"""The operators that no kernel replaces, each with the reason."""

CANNOT_VARY = (
    "a size varies that cannot have a range, such as an image's width, a product's columns or a softmax's length"
)
# In order of precedence: a node belongs to the first site that covers it.
_FINDERS: tuple[tuple[tuple[str, ...], Callable[[Node, Collection[Node], Options], Site]], ...] = (
    (("attention", "softmax"), attention_at),
    (("layernorm", "rmsnorm"), norm_at),
    (("rotary",), rotary_at),
    (("matmul", "einsum"), contraction_at),
    (("quantized_matmul",), quantized_at),
    (("convolution",), convolution_at),
    (("softmax",), softmax_at),
)


def find_sites(
    graph: Sequence[Node], options: Options, check: Callable[[Site], None] = lambda _: None, ranged: bool = False
) -> tuple[list[Site], Left]:
    """`check` raises `NotTakenError` for a site that the front end could not call."""
    fuse_norms(graph)
    fuse_rotaries(graph)
    if ranged:
        mark_ranged(graph)
    nodes, taken, sites, reasons = linked(graph), set[Node](), [], {}
    for ops, find in _FINDERS:
        for node in (node for node in nodes if node.op in ops and node not in taken):
            try:
                _check(node)
                site = find(node, taken, options)
                for one in site.covered:
                    _check(one)
                check(site)
            except (NotTakenError, InputError) as error:
                reasons[node] = str(error).partition(";")[0]
            else:
                sites.append(site)
                taken.update(site.covered)
    left = {
        node: reasons.get(node) or node.refusal or "there is no kernel for it"
        for node in nodes
        if node not in taken and node.label and node.op not in (*VIEWS, "given", "output")
    }
    return sorted(sites, key=lambda site: site.result.position), left


def anchor_of(site: Site) -> Node:
    """The operator that the site was found from."""
    return next(node for ops, _ in _FINDERS for node in site.covered if node.op in ops)


def leave(site: Site, reason: str, left: Left) -> None:
    """Notes that a site that was found gets no kernel after all."""
    left |= {node: reason for node in site.covered if node.label and node.op not in VIEWS}


def network_of(sites: Iterable[Site], left: Left) -> Network:
    counts = Counter[Workload](site.workload.simplified() for site in sites)
    heaviest_first = sorted(counts, key=lambda workload: -workload.flops * counts[workload])
    kinds = Counter((node.label, reason) for node, reason in left.items())
    left_out = [LeftOut(*kind, count) for kind, count in sorted(kinds.items())]
    return Network({workload: counts[workload] for workload in heaviest_first}, left_out)


def _check(node: Node) -> None:
    if node.refusal:
        raise NotTakenError(node.refusal)
    if any(one.shape is None or not one.count for one in (node, *node.inputs)):
        raise NotTakenError("it has a shape that is empty, or not known until the model runs")
    if node.dtype not in STORAGE and node.op != "isnan":
        raise NotTakenError(f"it is {node.dtype}")
