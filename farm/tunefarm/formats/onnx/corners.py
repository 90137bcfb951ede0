"""Finds a model's ranged workloads from its fixed ones at the corners of its sizes' ranges, and inside them."""

from collections.abc import Sequence
from dataclasses import replace

from tunefarm.core.errors import InputError
from tunefarm.core.graph.nodes import Site
from tunefarm.core.index import Index, Variable, largest
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.sizes import KEYS, QUERIES
from tunefarm.core.workload import Workload
from tunefarm.formats.graphs.sites import CANNOT_VARY, Left, anchor_of, leave


def ranged_sites(readings: Sequence[tuple[Sequence[Site], Left]], fixed: Sequence[Site]) -> tuple[list[Site], Left]:
    """The last reading has every size at its upper end, and its matches are the ones that count.

    `fixed` has the sites at those sizes alone. Where a mask turns out to be causal there, or to hide nothing, the file
    does not say whether PyTorch was given one, so both workloads are listed.
    """
    by_name = [{name_of(site): site.workload for site in sites} for sites, _ in readings]
    unmasked = {name_of(one): one for one in fixed if isinstance(one.workload, Attention) and not one.workload.mask}
    found, left = [], readings[-1][1]
    for site in readings[-1][0]:
        try:
            workload = _spanning([own.get(name_of(site)) for own in by_name], site.workload)
        except InputError as error:
            leave(site, str(error).partition(";")[0], left)
            continue
        found.append(replace(site, workload=workload))
        if isinstance(workload, Attention) and workload.mask and (twin := unmasked.get(name_of(site))):
            found.append(replace(twin, workload=twin.workload.over(workload.rangeable)))
    return found, left


def name_of(site: Site) -> object:
    """Identifies a site by something that is the same at all sizes."""
    anchor = anchor_of(site)
    return anchor.origin or anchor.users[0].origin


def _spanning(at_corners: Sequence[Workload | None], top: Workload) -> Workload:
    """A corner that matched in another way, as a size of 1 may, says nothing, so the ranges then start at 1."""
    if any(type(one) is type(top) and one and _fixed_sizes(one) != _fixed_sizes(top) for one in at_corners):
        raise InputError(CANNOT_VARY)
    seen = [one for one in at_corners if one and one.range_variant == top.range_variant]
    extents: dict[str, Index] = {}
    for name in top.rangeable:
        values = [largest(one.rangeable[name]) for one in seen] + ([1] if len(seen) < len(at_corners) else [])
        extents[name] = Variable(name, min(values), max(values)) if len(set(values)) > 1 else values[0]
    if KEYS in extents and all(one.rangeable[KEYS] == one.rangeable[QUERIES] for one in seen):
        extents[KEYS] = extents[QUERIES]
    return top.over(extents)


def _fixed_sizes(workload: Workload) -> list[int]:
    return sorted(size for size in workload.fixed_extents if size > 1)
