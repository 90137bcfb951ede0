"""Finds the kernels' results that may keep the kernels' own layout, since nothing after them depends on strides.

So convolutions that follow each other pass their tensors on with the channels last, and copy only at the two ends.
"""

from collections.abc import Iterable

import torch
from torch import fx

from tunefarm.core.graph.nodes import Site
from tunefarm.pytorch.graph.constant_folding import is_pure
from tunefarm.pytorch.graph.flops import name_of
from tunefarm.pytorch.graph.sizes import Sizes
from tunefarm.pytorch.rewriting.calls import sources_of, takes_any_strides

_IGNORE_STRIDES = ("native_layer_norm", "sym_size")
_FOLLOW_STRIDES = (
    *("convolution", "_native_batch_norm_legit_no_training", "_batch_norm_no_update", "constant_pad_nd", "cat"),
    *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "mean", "upsample_nearest2d"),
    *("permute", "transpose", "getitem"),
)
"""Like the pointwise operators, these take inputs of any strides, and their results' strides follow from those."""


def freely_strided(graph: fx.Graph, sites: Iterable[Site], sizes: Sizes) -> set[fx.Node]:
    """The tensors that may have any strides, once kernels run at these sites."""
    ending, free = {site.result.origin: site for site in sites}, dict[fx.Node, bool]()
    for node in reversed(graph.nodes):
        if node.users and node not in free:  # Only a kernel's own operators read it.
            continue
        if site := ending.get(node):
            reads = [(one, takes_any_strides(site, place, sizes)) for place, one in enumerate(sources_of(site))]
        else:
            follows = name_of(node) in _FOLLOW_STRIDES or torch.Tag.pointwise in getattr(node.target, "tags", ())
            takes = is_pure(node) and (name_of(node) in _IGNORE_STRIDES or (follows and free.get(node, False)))
            reads = [(one, takes) for one in node.all_input_nodes]
        for one, takes in reads:
            free[one] = takes and free.get(one, True)
    return {node for node, is_free in free.items() if is_free}
