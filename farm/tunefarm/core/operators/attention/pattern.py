"""Finds attention, whether it is one operator or is spelt out around a softmax."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunefarm.core.dtypes import FLOAT32, STORAGE
from tunefarm.core.graph.layouts import Fold, fold_input, fold_output, lies_as, unfolded
from tunefarm.core.graph.nodes import CONVERSIONS, Node, NotTakenError, Operand, Options, Site
from tunefarm.core.operators.attention.grouping import before_repeat, before_transpose
from tunefarm.core.operators.attention.workload import LAYOUTS, attention

_MASKED_SCORE = -1e9
"""A score that is this or less has no weight beside any other."""
_ABSORBING_MASK = -1e30
"""Adding this to a score is the same as putting it in the score's place, which shows in a wholly masked row."""


@dataclass
class _Match:
    q: Node
    k: Node
    v: Node
    result: Node
    scale: float
    mask: Node | None = None
    masking: tuple[float, float] | None = None
    causal: bool = False
    keys_last: bool = False
    """Whether `k` is transposed."""
    covered: list[Node] = field(default_factory=list)
    mask_dtype: str = ""
    """The type in which the model adds the mask's values, or fills them in."""


def attention_at(node: Node, taken: Collection[Node], options: Options) -> Site:
    match = _match_operator(node) if node.op == "attention" else _match_decomposed(node)
    if match is None:
        raise NotTakenError
    if any(one.dtype not in (match.q.dtype, FLOAT32) for one in match.covered if one.op != "isnan"):
        raise NotTakenError("its scores pass through another type than its operands' or float32")
    _trace_mask(match)
    _trace_groups(match)
    return _site_of(match, taken, options)


def _match_operator(node: Node) -> _Match:
    q, k, v, *mask = node.inputs
    scale = node.attributes["scale"] or (q.sizes or (1,))[-1] ** -0.5
    masking = (0.0, -np.inf) if mask and mask[0].dtype == "bool" else None
    return _Match(q, k, v, node, scale, mask[0] if mask else None, masking, node.attributes["causal"], covered=[node])


def _match_decomposed(softmax: Node) -> _Match | None:
    covered, node = [softmax], softmax
    guards = [user for user in node.users if user.op == "isnan"]  # Exporters put 0 where a row was wholly masked.
    if guards and (where := guards[0].only_user) and where.op == "where" and set(node.users) == {guards[0], where}:
        if where.inputs[1].number != 0:
            return None
        covered += [guards[0], node := where]
    while (user := node.only_user) and user.op in CONVERSIONS:
        covered.append(node := user)
    if not (user and user.op == "matmul" and user.inputs[0] is node):
        return None
    scores = softmax.inputs[0]
    while scores.op in CONVERSIONS and scores.only_user:
        covered.append(scores)
        scores = scores.inputs[0]
    for start, mask, masking in _mask_candidates(scores):
        path, scale = [start], 1.0
        while path[-1].only_user and (path[-1].op in CONVERSIONS or path[-1].scaling()):
            before, factor = path[-1].scaling() or (path[-1].inputs[0], 1.0)
            path, scale = [*path, before], scale * factor
        if (product := path[-1]).op == "matmul" and product.only_user and product.shape == softmax.shape:
            covered += [user, *path] if mask is None else [user, *path, scores]
            q, k = product.inputs
            return _Match(q, k, user.inputs[1], user, scale, mask, masking, keys_last=True, covered=covered)
    return None


def _mask_candidates(scores: Node) -> list[tuple[Node, Node | None, tuple[float, float] | None]]:
    """The ways in which a node might be some scores and a mask."""
    if scores.op == "add" and scores.only_user:
        return [(one, other, None) for one, other in (scores.inputs, scores.inputs[::-1]) if other.number is None]
    if scores.op == "where" and scores.only_user:
        condition, yes, no = scores.inputs
        if no.number is not None and no.number <= _MASKED_SCORE:
            return [(yes, condition, (0.0, min(no.number, _ABSORBING_MASK)))]
        if yes.number is not None and yes.number <= _MASKED_SCORE:
            return [(no, condition, (min(yes.number, _ABSORBING_MASK), 0.0))]
        return []
    return [(scores, None, None)]


def _trace_mask(match: _Match) -> None:
    """Goes back from the mask to the smallest tensor that says as much, which layers can then share."""
    while match.mask and match.mask.op == "expand":
        match.mask = match.mask.inputs[0]
    if not (mask := match.mask):
        return
    if match.masking:
        finite = [abs(value) for value in match.masking if math.isfinite(value)]
        fits = match.q.dtype in STORAGE and max(finite) <= STORAGE[match.q.dtype].largest
        match.mask_dtype = match.q.dtype if fits else FLOAT32
        return
    match.mask_dtype = mask.dtype if mask.dtype == match.q.dtype else FLOAT32
    if mask.op == "where" and mask.dtype in STORAGE:
        condition, yes, no = mask.inputs
        # Values of another type would be rounded by `where`, and not by the kernel's wider mask.
        if yes.number is not None and no.number is not None and {yes.dtype, no.dtype} == {mask.dtype}:
            match.mask, match.masking = condition, (yes.number, no.number)
            match.covered += [mask] if mask.only_user else []


def _trace_groups(match: _Match) -> None:
    """Takes the keys and values as they were before their heads were repeated, if both were."""
    keys = before_transpose(match.k) if match.keys_last else (match.k, [], 1.0)
    if keys and (k := before_repeat(keys[0])) and (v := before_repeat(match.v)) and k[0].shape == v[0].shape:
        match.k, match.v, match.keys_last, match.scale = k[0], v[0], False, match.scale * keys[2]
        match.covered += [*keys[1], *k[1], *v[1]]


def _site_of(match: _Match, taken: Collection[Node], options: Options) -> Site:
    tensors = (match.q, match.k, match.v)
    axes = ((0, 1, 2, 3), (0, 1, 3, 2) if match.keys_last else (0, 1, 2, 3), (0, 1, 2, 3))
    if any(len(one.sizes) != 4 or one.dtype != match.result.dtype for one in tensors):
        raise NotTakenError("its tensors are not all [batch, heads, sequence, head dimension] of one type")
    (batch, heads, queries, depth), (_, kv_heads, keys, _) = match.q.sizes, match.v.sizes
    if {tuple(match.k.sizes[axis] for axis in axes[1]), match.v.sizes} != {(batch, kv_heads, keys, depth)}:
        raise NotTakenError("its queries, keys and values differ in batch size or in head dimension")
    folds = [fold_input(one, taken, scaled=one is not match.v) for one in tensors]
    lead = 0 if keys in (1, queries) else 2  # What lies otherwise is copied, which a KV cache must not be.
    is_bshd = folds[lead].order != LAYOUTS["bhsd"] and lies_as(tensors[lead].sizes, folds[lead].order, LAYOUTS["bshd"])
    layout = "bshd" if is_bshd else "bhsd"
    if match.q.ranged and queries == keys == 1:  # Both fit, and longer sequences are likelier to have this.
        layout = "bshd"
    wanted = LAYOUTS[layout]
    operands = [
        _operand(one, fold, [own[axis] for axis in wanted]) for one, fold, own in zip(tensors, folds, axes, strict=True)
    ]
    mask, masking = _mask(match, (batch, heads, queries, keys))
    scale = _canonical_scale(match.scale * folds[0].factor * folds[1].factor, depth, match.q.dtype)
    more: dict[str, Any] = {**masking, "kv_heads": kv_heads, "keys": keys, "scale": scale, "layout": layout}
    more |= options(match.result)
    if mask and match.mask_dtype != match.q.dtype:
        more["mask_dtype"] = match.mask_dtype
    out, order = fold_output(match.result, taken), None
    if not lies_as(match.result.sizes, out.order, wanted):
        out, order = unfolded(match.result), wanted  # Each layout is its own inverse.
    covered = [*match.covered, *(node for fold in (*folds, out) for node in fold.covered)]
    return Site(attention(batch, heads, queries, depth, **more), [*operands, *mask], covered, out.other, order)


def _canonical_scale(scale: float, depth: int, dtype: str) -> float:
    """The usual scale, if this is what becomes of it when an exporter rounds its constants to the model's type."""

    def rounded(value: float) -> float:
        return float(np.array(value).astype(STORAGE.get(dtype, FLOAT32).numpy))

    whole = [depth**-0.5, rounded(depth**-0.5), 1 / rounded(depth**0.5), rounded(1 / rounded(depth**0.5))]
    spellings = [*whole, *(rounded(one**0.5) ** 2 for one in whole)]  # Some scale both q and k by the root.
    return depth**-0.5 if any(math.isclose(scale, one, rel_tol=1e-6) for one in spellings) else scale


def _operand(node: Node, fold: Fold, wanted: list[int]) -> Operand:
    if lies_as(node.sizes, fold.order, wanted):
        return Operand(fold.other, tuple(node.sizes[axis] for axis in wanted))
    return Operand(fold.other, tuple(node.sizes[axis] for axis in fold.order), tuple(map(fold.order.index, wanted)))


def _mask(match: _Match, shape: tuple[int, ...]) -> tuple[list[Operand], dict[str, bool]]:
    """The mask as an operand if it is needed, and the workload's options for it. Exporters spell causal as a mask."""
    given = {"causal": match.causal}
    if match.mask is None:
        return [], given
    own = (1,) * (4 - len(match.mask.sizes)) + match.mask.sizes
    if (
        match.mask.shape is None
        or len(own) > 4
        or any(size not in (1, full) for size, full in zip(own, shape, strict=True))
    ):
        raise NotTakenError("its mask does not have the shape of its scores")
    if not match.mask.ranged and (values := match.mask.known()) is not None:
        added = np.broadcast_to(np.where(values, *match.masking) if match.masking else values, (*own[:2], *shape[2:]))
        hiding = max(_MASKED_SCORE, -0.9 * STORAGE.get(match.mask_dtype, FLOAT32).largest)
        if not added.any():
            return [], given
        diagonals = {"causal": 0} | ({"causal_lower_right": shape[3] - shape[2]} if shape[3] > shape[2] else {})
        for option, diagonal in diagonals.items():
            if np.where(np.tri(shape[2], shape[3], diagonal) > 0, added == 0, added <= hiding).all():
                return [], given if match.causal else {option: True}
    return [Operand(match.mask, own, masking=match.masking)], given | {"mask": True, "mask_per_head": own[1] > 1}
