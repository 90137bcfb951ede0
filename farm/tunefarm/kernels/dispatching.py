"""What joining a range's variants needs on any backend: their `Dispatch`, and the table as C."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunefarm.core.dispatch import Dispatch, TableRow
from tunefarm.core.schedule import Config, Entrypoint
from tunefarm.core.sizes import CAPACITY
from tunefarm.core.workload import Workload
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, block, function


def joined_entrypoint(workload: Workload, sources: Sequence[Source], table: Sequence[TableRow]) -> Entrypoint:
    """Joins the variants' entry points. The workspace is the largest that the table ever asks for."""
    variants = tuple(source.variant for source in sources if source.variant)
    capacity = 0 if workload.capacity is None else workload.capacity.high
    dispatch = Dispatch(json.dumps(workload.to_spec()), workload.ranges, variants, tuple(table), capacity)
    entrypoints = [source.entrypoint for source in sources]
    return replace(
        entrypoints[0],
        workspace_bytes=max(dispatch.formula(variants[row.variant].workspace_bytes)(row.up_to) for row in table),
        steps=tuple(step for one in entrypoints for step in one.steps),
        alignments=tuple(map(max, zip(*(one.alignments for one in entrypoints), strict=True))),
        dispatch=dispatch,
    )


def variant_heading(number: int, config: Config) -> Lines:
    return [f"/* Variant {number}", *(f" *   {name} = {value}" for name, value in sorted(config.items())), " */", ""]


def declared_sizes(dispatch: Dispatch) -> str:
    return f"const long {', '.join(f'{size} = sizes[{place}]' for place, size in enumerate(dispatch.sizes))};"


def by_table(dispatch: Dispatch, otherwise: str, body: Callable[[int], Lines]) -> Lines:
    """A function's body that runs the variant's lines, which must return, or outside the range returns `otherwise`."""
    below = " || ".join(f"{size} < {size.low}" for size in dispatch.sizes)
    if dispatch.max_capacity:
        capacity = f"sizes[{len(dispatch.sizes)}]"
        below += f" || {capacity} < {dispatch.sizes[-1]} || {capacity} > {dispatch.max_capacity}"
    lines = [declared_sizes(dispatch), f"if ({below}) return {otherwise};"]
    for row in dispatch.table:
        fits = " && ".join(f"{size} <= {most}" for size, most in zip(dispatch.sizes, row.up_to, strict=True))
        own = body(row.variant)
        lines += block(f"if ({fits})", own) if own[1:] else [f"if ({fits}) {own[0]}"]
    return [*lines, f"return {otherwise};"]


def workspace_function(entrypoint: Entrypoint, dispatch: Dispatch, linkage: str = "") -> Lines:
    body = by_table(dispatch, "-1", lambda number: [f"return {dispatch.variants[number].workspace_bytes};"])
    signature = f"{linkage}long {entrypoint.symbol}_workspace_bytes(const long *sizes)"
    return function("The workspace that a call needs at these sizes, or -1 outside the range.", signature, body)


def size_words(dispatch: Dispatch) -> str:
    words = [f"{size} ({size.low}..{size.high})" for size in dispatch.sizes]
    capacity = f"{CAPACITY} (the positions in the buffers of k and v, {dispatch.sizes[-1]}..{dispatch.max_capacity})"
    return ", ".join([*words, capacity] if dispatch.max_capacity else words)
