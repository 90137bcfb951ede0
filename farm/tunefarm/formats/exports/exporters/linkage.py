"""Gives the names in a user's exported source a prefix or a namespace, so that several link into one program.

One source at two sizes defines the same names twice. For templates and inline functions a linker says nothing, and
keeps the first.
"""

import contextlib
import re
import warnings
from collections import Counter

from tunefarm.core.custom.directives import directives
from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import TunefarmError
from tunefarm.core.keys import digest_bytes
from tunefarm.formats.exports.exporters.exporter import exporter_of
from tunefarm.formats.exports.manifest import Listing
from tunefarm.kernels.custom.source import CALL_MARK

_GLOBAL = re.compile(r"^\s*\.(?:globl|global|weak)\s+([A-Za-z_]\w*)\s*(?:(?:#|//).*)?$", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^(?:\s+(?:@\S+\s+)?|(?=\.const))([a-z][\w.]*|\.(?:long|quad|value|short|word|xword|const))(?=[\s;])(.*)",
    re.MULTILINE,
)
_NUMBER = re.compile(r"(?<![\w.%])(?<!\w\$)-?\d\w*")
_REMARK = re.compile(r"(?://|# ).*")
_DEFINED = re.compile(r"^(\w+):|\.(?:comm|set)\s+(\w+)", re.MULTILINE)
_C_LINKAGE = re.compile(r'\bextern\s*"C"(?=(?:[^{;(]{0,200}?\b(\w+)\s*\([^{;]{0,2000};)?)')
"""Its group is the function's name, if it only declares one."""
# Sources often overload these for vector types, and in a namespace that would hide CUDA's own.
_CUDA_BUILT_IN = re.compile(
    r"\b(make_u?(?:float|double|int|char|short)[1-4]|f?(?:min|max|abs)|(?:fmin|fmax|fabs|floor|ceil|fmod|r?sqrt|exp|pow)f"
    r"|atomic(?:Add|Min|Max)|__ldg|__shfl(?:_up|_down|_xor)?_sync)\s*\("
)


def with_own_names(source: str, workload: CustomKernel, listing: Listing) -> str:
    """The renamed source is taken only if it compiles to the same instructions. Otherwise two refuse to link."""
    entrypoint, opening = listing.entrypoint, f'#line 1 "{workload.kernel}"\n'
    exporter, (macros, _, rest) = exporter_of(entrypoint), source.partition(opening)
    text, _, call = rest.rpartition(CALL_MARK)
    namespace = f"{entrypoint.symbol}_own"
    cause = "this host cannot compile it"
    with contextlib.suppress(TunefarmError):
        if plain := exporter.assembly(source, workload, entrypoint):
            if workload.spec["language"] == "c":
                names = [name for name in _GLOBAL.findall(plain) if name != entrypoint.symbol]
                body = "".join(f"#define {name} {entrypoint.symbol}_{name}\n" for name in names) + opening + text
            else:
                body = _in_namespace(opening + text, namespace, None if entrypoint.sm else _defined(plain))
            renamed = f"{macros}{_system_headers(text, macros)}{body}{CALL_MARK}{call}"
            assembly = exporter.assembly(renamed, workload, entrypoint) or ""
            called = set(re.findall(rf"\b(?:callq?|jmp|bl?)\s+(_Z\w*{namespace}\w*)", assembly))
            if _instructions(assembly) == _instructions(plain) and called <= _defined(assembly):
                return renamed
            cause = "it does not mean the same under other names"
    warnings.warn(
        f"{listing.data['source']} keeps its global names, since {cause}; to use it in one program with another size "
        f"or with a source that shares its names, take {listing.binary}",
        stacklevel=6,
    )
    guards = (re.sub(r"\W", "_", workload.kernel), digest_bytes(workload.spec["source"].encode())[:12])
    return source + "".join(f"char tunefarm_link_only_one_source_of_{name} = 1;\n" for name in guards)


def _in_namespace(text: str, name: str, defined: set[str] | None) -> str:
    """`defined` has the source's own symbols, and is None for CUDA. A library's function keeps its C linkage."""
    built_in = sorted(set(_CUDA_BUILT_IN.findall(text))) if defined is None else []
    declarations = "".join(f"using ::{one};\n" for one in built_in)

    def linkage(found: re.Match[str]) -> str:
        return found[0] if found[1] and defined is not None and found[1] not in defined else f'{found[0][:-1]}++"'

    return f"inline namespace {name} {{\n{declarations}{_C_LINKAGE.sub(linkage, text)}}}\n"


def _system_headers(text: str, macros: str) -> str:
    """Runs the text's directives alone as far as its last header, and then puts the macros back as they were.

    The headers' guards then keep them out of the text itself.
    """
    leading = directives(text)
    while leading and leading[-1].kind != "include":
        leading.pop()
    if not leading:
        return ""
    job = {one.name: one.line for one in directives(macros) if one.kind == "define"}
    lines, own = ["/* The headers come first, and keep their names. */"], dict[str, None]()
    for one in leading:
        lines.append(one.line)
        if one.kind == "define" and one.name not in job:
            lines.append(f"#define tunefarm_defined_{one.name}")
            own[one.name] = None
    lines += ["#endif"] * sum(one.nesting for one in leading)
    lines += [f"#ifdef tunefarm_defined_{name}\n#undef {name}\n#endif" for name in own]
    return "\n".join([*lines, *(f"#undef {name}\n{line}" for name, line in job.items()), ""])


def _instructions(assembly: str) -> Counter[tuple[str, ...]]:
    """Each instruction and each word of data, with its numbers and without its names."""
    found = _INSTRUCTION.findall(assembly)
    return Counter((opcode, *_NUMBER.findall(_REMARK.sub("", operands))) for opcode, operands in found)


def _defined(assembly: str) -> set[str]:
    return {label or other for label, other in _DEFINED.findall(assembly)}
