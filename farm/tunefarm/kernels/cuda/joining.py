"""Joins a range's variants in one CUDA file, with a launcher that picks one from the sizes."""

from collections.abc import Sequence
from dataclasses import replace

from tunefarm.core.dispatch import TableRow
from tunefarm.core.index import bounds, parse_index
from tunefarm.core.schedule import Config, Entrypoint
from tunefarm.core.workload import Workload
from tunefarm.kernels.cuda.entry import build_note, declared_parameters, for_nvcc, launching
from tunefarm.kernels.dispatching import by_table, joined_entrypoint, size_words, variant_heading, workspace_function
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, argument_words, function, heading


def join_variants(workload: Workload, variants: Sequence[tuple[Config, Source]], table: Sequence[TableRow]) -> Source:
    sources = [_numbered(source, number) for number, (_, source) in enumerate(variants)]
    entrypoint = joined_entrypoint(workload, sources, table)
    lines = heading(workload, [build_note(entrypoint)], {})
    for number, ((config, _), source) in enumerate(zip(variants, sources, strict=True)):
        packer = [source.packer] if source.packer and not number else []
        lines += [*variant_heading(number, config), f"namespace variant{number} {{", source.text, *packer, "}", ""]
    return Source("\n".join([*lines, *_launchers(workload, entrypoint, sources)]), entrypoint)


def _numbered(source: Source, number: int) -> Source:
    """A kernel's symbol knows no namespace."""
    assert source.variant
    text, entrypoint = source.text, source.entrypoint
    for step in entrypoint.steps:
        text = text.replace(f"{step.symbol}(", f"{step.symbol}_{number}(")
    steps = tuple(replace(step, symbol=f"{step.symbol}_{number}") for step in entrypoint.steps)
    grids = tuple(replace(grid, launch=f"{grid.launch}_{number}") for grid in source.variant.grids)
    return replace(
        source, text=text, entrypoint=replace(entrypoint, steps=steps), variant=replace(source.variant, grids=grids)
    )


def _launchers(workload: Workload, entrypoint: Entrypoint, sources: Sequence[Source]) -> Lines:
    dispatch = entrypoint.dispatch
    assert dispatch

    def launch(number: int) -> Lines:
        steps = zip(sources[number].entrypoint.steps, dispatch.variants[number].grids, strict=True)
        named = [(replace(step, symbol=f"variant{number}::{step.symbol}"), grid.blocks) for step, grid in steps]
        each = (launching(step, blocks, bounds(parse_index(blocks, dispatch.sizes))[0] < 1) for step, blocks in named)
        return [*(line for lines in each for line in lines), "return error;"]

    names = ", ".join(map(argument_words, workload.arguments))
    comment = f"Arguments: {names}. Sizes: {size_words(dispatch)}. Outside the range it queues nothing, and returns -1."
    parameters = "void *const *arguments, void *workspace, const long *sizes, cudaStream_t stream"
    body = [*declared_parameters(len(workload.arguments), dispatch.parameters), *by_table(dispatch, "-1", launch)]
    functions = function(comment, f'extern "C" int {entrypoint.symbol}({parameters})', body)
    if (packing := entrypoint.packing) and packing.launch:
        in_first = replace(packing.launch, symbol=f"variant0::{packing.launch.symbol}")
        entrypoint = replace(entrypoint, packing=replace(packing, launch=in_first))
    functions += workspace_function(entrypoint, dispatch, 'extern "C" ')
    if any("minimum(" in line for line in functions):
        functions = [*function("", "static long minimum(long x, long y)", ["return x < y ? x : y;"]), *functions]
    return for_nvcc(entrypoint, functions)
