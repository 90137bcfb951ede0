"""Joins a range's variants in one C file, behind an entry point that picks one from the sizes."""

import re
from collections.abc import Sequence

from tunefarm.core.dispatch import TableRow
from tunefarm.core.schedule import Config
from tunefarm.core.workload import Workload
from tunefarm.kernels.cpu.entry import RANGED_PARAMETERS, VARIANT_ENTRY, build_note
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.dispatching import by_table, joined_entrypoint, size_words, variant_heading, workspace_function
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import argument_words, function, heading


def join_variants(
    workload: Workload, isa: Isa, variants: Sequence[tuple[Config, Source]], table: Sequence[TableRow]
) -> Source:
    sources = [source for _, source in variants]
    entrypoint, threads = joined_entrypoint(workload, sources, table), max(source.threads for source in sources)
    dispatch = entrypoint.dispatch
    assert dispatch
    lines = heading(workload, [build_note(isa, threads)], {})
    for number, (config, source) in enumerate(variants):
        lines += [*variant_heading(number, config), _with_suffix(source.text, number)]
    lines += [_with_suffix(sources[0].packer, "packing")] if entrypoint.packing else []
    names = ", ".join(map(argument_words, workload.arguments))
    comment = f"Arguments: {names}. Sizes: {size_words(dispatch)}. Outside the range it does nothing, and returns -1."
    body = by_table(dispatch, "-1", lambda number: [f"return {VARIANT_ENTRY}_{number}(arguments, workspace, sizes);"])
    lines += function(comment, f"int {entrypoint.symbol}({RANGED_PARAMETERS})", body)
    return Source("\n".join([*lines, *workspace_function(entrypoint, dispatch)]), entrypoint, threads)


def _with_suffix(text: str, suffix: object) -> str:
    """C has no namespaces, so the static functions and the structs of each part get a suffix of its own."""
    functions = "|".join(re.findall(r"^static .*?(\w+)\([^(]", text, re.MULTILINE))
    return re.sub(rf"\b({functions or '$^'})(?=\()|\bstruct \w+|\brun_thread\b", rf"\g<0>_{suffix}", text)
