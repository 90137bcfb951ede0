"""A user's source for one schedule: its macros, then the source as it is, then the function that callers use."""

import itertools
import re
from collections.abc import Iterator

from tunefarm.core.custom.directives import directives, is_lone_include
from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import InputError
from tunefarm.core.schedule import Config, Entrypoint, Launch, Value
from tunefarm.core.target import Target
from tunefarm.kernels.cpu import entry as cpu_entry
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.cuda import entry as cuda_entry
from tunefarm.kernels.custom.cpu_compiler import custom_flags
from tunefarm.kernels.custom.entry import cpu_function, cpu_prelude, cuda_launcher
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines

NVCC_FLAG = "--expt-relaxed-constexpr"
"""It lets device code call `std::max` and the like, as NVRTC does."""
CALL_MARK = '#line 1 "the call that the job describes"'
_UNROLL = re.compile(
    r"^([ \t]*#[ \t]*pragma[ \t]+(?:GCC[ \t]+)?unroll)[ \t(]+([A-Za-z_]\w*)[ \t)]*(?=$|//|/\*)", re.MULTILINE
)
_MAX_HIDDEN = 1 << 16
_WMMA_ALIGNMENT = 32


def render_for_cpu(workload: CustomKernel, target: Target, config: Config) -> Source:
    isa, symbol = isa_of(target), cpu_entry.symbol_of(workload)
    command = f"gcc or clang: -c {' '.join(custom_flags(workload, isa))}"
    lines = _own_source(workload, {**workload.constants, **config}, command)
    lines[1:1] = cpu_prelude(workload)
    lines += cpu_function(workload, symbol, isa)
    entrypoint = Entrypoint(symbol, 0, isa.requires, (), _alignments(workload))
    return Source("\n".join(lines), entrypoint, workload.threads, workload)


def render_for_cuda(workload: CustomKernel, target: Target, config: Config) -> Source:
    """Raises an `InputError` if the schedule has no valid launch."""
    spec, names = workload.spec, {**workload.constants, **config}
    grid, block = (
        tuple(workload.expression(one).whole(names) for one in spec["launch"][key]) for key in ("grid", "block")
    )
    launch = Launch(spec["kernel"], grid, block, workload.expression(spec["launch"]["shared_bytes"]).whole(names, 0))
    if spec.get("launch_macros"):
        sizes = zip(("grid_size", "block_size"), (grid, block), strict=True)
        names = {f"{kind}_{axis}": size for kind, own in sizes for axis, size in zip("xyz", own, strict=True)} | names
    sm, symbol = f"sm_{target.properties['sm']}", cuda_entry.symbol_of(workload)
    lines = _own_source(workload, names, f"nvcc: {' '.join([f'-arch={sm}', NVCC_FLAG, *spec.get('flags', ())])}")
    uses_wmma = any((one.kind, one.name) == ("include", "mma.h") for one in directives(spec["source"]))
    alignments = _alignments(workload, _WMMA_ALIGNMENT if uses_wmma else 0)
    entrypoint = Entrypoint(symbol, 0, (sm,), (launch,), alignments)
    return Source("\n".join([*lines, *cuda_launcher(workload, symbol, launch)]), entrypoint, custom=workload)


def _alignments(workload: CustomKernel, least: int = 0) -> tuple[int, ...]:
    return tuple(max(least, workload.alignment) if one.value is None else one.item_bytes for one in workload.arguments)


def _text(value: Value) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _own_source(workload: CustomKernel, names: Config, command: str) -> Lines:
    def unroll(found: re.Match[str]) -> str:
        """Compilers expand no macro in this pragma. A factor of 0 leaves it out, as in Kernel Tuner."""
        if found[2] not in names:
            return found[0]
        return f"{found[1]} {_text(names[found[2]])}" if names[found[2]] else ""

    taken = {argument.name for argument in workload.arguments}
    macros = {name: value for name, value in names.items() if name not in taken}
    hidden = {name: value for name, value in macros.items() if not _configures_headers(workload, name)}
    return [
        f"/* One schedule of {workload.kernel}, by tunefarm. Build with {command} */",
        *(f"#define {name} {_text(value)}" for name, value in macros.items()),
        f'#line 1 "{workload.kernel}"',
        _hiding(hidden, _UNROLL.sub(unroll, workload.spec["source"])),
        "",
        CALL_MARK,
    ]


def _configures_headers(workload: CustomKernel, name: str) -> bool:
    """Whether a macro is meant for system headers, as are NDEBUG, _GNU_SOURCE and one that the source never uses."""
    if name == "NDEBUG" or name.startswith("_"):
        return True
    fixed = name in workload.spec.get("defines", ()) and name.isupper() and "_" in name
    return fixed and not re.search(rf"\b{name}\b", workload.spec["source"])


def _hiding(macros: Config, text: str) -> str:
    """System headers use names such as n and BLOCK_THREADS, so they are read with the job's macros out of sight."""
    lines, number, count, macros = [], 1, 0, dict(macros)
    for including, run in itertools.groupby(text.split("\n"), is_lone_include):
        first, own = number, list(run)
        for line in own:
            number = int(found[1]) if (found := re.match(r"#line (\d{1,10})", line)) else number + 1
        if not including:
            lines += own
            for name in _redefined("\n".join(own)):  # The source has made that one its own.
                macros.pop(name, None)
            continue
        if (count := count + len(macros)) > _MAX_HIDDEN:
            raise InputError("the source has too many lines of #include <...>; include each header once")
        lines += [*(f"#undef {name}" for name in macros), f"#line {first}", *own]
        # NVRTC has no pop_macro.
        lines += [
            *(f"#undef {name}\n#define {name} {_text(value)}" for name, value in macros.items()),
            f"#line {number}",
        ]
    return "\n".join(lines)


def _redefined(text: str) -> Iterator[str]:
    """Passes over a default value under #ifndef, which the job's own overrides."""
    before = None
    for one in directives(text):
        if one.kind == "undef" or (one.kind == "define" and before != ("ifndef", one.name)):
            yield one.name
        before = one.kind, one.name
