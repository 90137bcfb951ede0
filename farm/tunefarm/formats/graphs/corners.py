"""Finds a model's ranged workloads from its fixed ones at each corner of its sizes' ranges."""

from collections.abc import Sequence
from dataclasses import replace

from tunefarm.core.errors import InputError
from tunefarm.core.graph.nodes import Site
from tunefarm.core.index import Index, Variable, largest
from tunefarm.core.sizes import KEYS, QUERIES
from tunefarm.core.workload import Workload
from tunefarm.formats.graphs.sites import CANNOT_VARY, Left, anchor_of, leave


def ranged_sites(readings: Sequence[tuple[list[Site], Left]]) -> tuple[list[Site], Left]:
    """The last reading has every size at its upper end, and its matches are the ones that count."""
    by_name = [{_name(site): site.workload for site in sites} for sites, _ in readings]
    found, left = [], readings[-1][1]
    for site in readings[-1][0]:
        try:
            found.append(replace(site, workload=_spanning([own.get(_name(site)) for own in by_name], site.workload)))
        except InputError as error:
            leave(site, str(error).partition(";")[0], left)
    return found, left


def _name(site: Site) -> object:
    anchor = anchor_of(site)
    return anchor.origin or anchor.users[0].origin


def _spanning(at_corners: Sequence[Workload | None], top: Workload) -> Workload:
    """A corner that did not match says nothing, so the ranges then start at 1."""
    seen = [one for one in at_corners if one]
    if any(one.range_variant != top.range_variant for one in seen):
        raise InputError(CANNOT_VARY)
    extents: dict[str, Index] = {}
    for name in top.rangeable:
        values = [largest(one.rangeable[name]) for one in seen] + ([1] if None in at_corners else [])
        extents[name] = Variable(name, min(values), max(values)) if len(set(values)) > 1 else values[0]
    if KEYS in extents and all(one.rangeable[KEYS] == one.rangeable[QUERIES] for one in seen):
        extents[KEYS] = extents[QUERIES]
    return top.over(extents)
