"""A user's source for one schedule: its macros, then the source as it is, then the function that callers use.

Any word may be a macro, so the names that are added here all start with `tunefarm_`.
"""

import re
from collections.abc import Sequence

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import InputError
from tunefarm.core.schedule import Config, Entrypoint, Launch, Value
from tunefarm.core.target import Target
from tunefarm.core.workload import Argument
from tunefarm.kernels.cpu import entry as cpu_entry
from tunefarm.kernels.cpu.compiler import custom_flags
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.cuda import entry as cuda_entry
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, function

# These use names such as n and k, so they go ahead of the macros.
_TOOLKIT_HEADERS = re.compile(r'^[^\S\n]*#\s*include\s*[<"]((?:cuda_fp16|cuda_bf16|mma)\.h)[>"]', re.MULTILINE)
_UNROLL = re.compile(
    r"^([ \t]*#[ \t]*pragma[ \t]+(?:GCC[ \t]+)?unroll)[ \t(]+([A-Za-z_]\w*)[ \t)]*(?=$|//|/\*)", re.MULTILINE
)
_MAX_HIDDEN = 1 << 16
_ANY_POINTER = "struct tunefarm_any { void *tunefarm_p; template <class tunefarm_T> operator tunefarm_T *() const"


def render_for_cpu(workload: CustomKernel, target: Target, config: Config) -> Source:
    isa, symbol = isa_of(target), cpu_entry.symbol_of(workload)
    command = f"gcc or clang: {' '.join(custom_flags(workload, isa))}"
    lines = [*_own_source(workload, {**workload.constants, **config}, command), *_cpu_function(workload, symbol)]
    entrypoint = Entrypoint(symbol, 0, isa.requires, (), _alignments(workload, 16))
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
    sm, symbol, headers = (
        f"sm_{target.properties['sm']}",
        cuda_entry.symbol_of(workload),
        _TOOLKIT_HEADERS.findall(spec["source"]),
    )
    lines = _own_source(workload, names, f"nvcc or NVRTC: {' '.join([f'-arch={sm}', *spec.get('flags', ())])}")
    lines[1:1] = [f"#include <{header}>" for header in dict.fromkeys(headers)]
    entrypoint = Entrypoint(symbol, 0, (sm,), (launch,), _alignments(workload, 32 if "mma.h" in headers else 16))
    return Source("\n".join([*lines, *_cuda_launcher(workload, symbol, launch)]), entrypoint, custom=workload)


def _alignments(workload: CustomKernel, usual: int) -> tuple[int, ...]:
    return tuple(usual if one.value is None else one.item_bytes for one in workload.arguments)


def _text(value: Value) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _own_source(workload: CustomKernel, names: Config, command: str) -> Lines:
    def unroll(found: re.Match[str]) -> str:
        """Compilers expand no macro in this pragma. A factor of 0 leaves it out, as in Kernel Tuner."""
        if found[2] not in names:
            return found[0]
        return f"{found[1]} {_text(names[found[2]])}" if names[found[2]] else ""

    taken = {argument.name for argument in workload.arguments}
    text = _UNROLL.sub(unroll, workload.spec["source"])
    if workload.spec["language"] == "c++":
        text = _hiding([name for name in (*workload.sizes, *workload.spec["parameters"]) if name not in taken], text)
    return [
        f"/* One schedule of {workload.kernel}, by tunefarm. Build with {command} */",
        *(f"#define {name} {_text(value)}" for name, value in names.items() if name not in taken),
        f'#line 1 "{workload.kernel}"',
        text,
        "",
        '#line 1 "the call that the job describes"',
    ]


def _hiding(macros: Sequence[str], text: str) -> str:
    """C++'s own headers use names such as N, so they are read with the job's macros out of sight."""
    lines, number, hidden = [], 1, 0
    for line in text.split("\n"):
        number = int(found[1]) if (found := re.match(r"#line (\d{1,10})", line)) else number + 1
        if re.fullmatch(r"\s*#\s*include\s*<[^>]*>\s*(//.*)?", line):
            if (hidden := hidden + len(macros)) > _MAX_HIDDEN:
                raise InputError("the source has too many lines of #include <...>; include each header once")
            lines += [f'#pragma push_macro("{name}")\n#undef {name}' for name in macros]
            lines += [line, *(f'#pragma pop_macro("{name}")' for name in macros), f"#line {number}"]
        else:
            lines.append(line)
    return "\n".join(lines)


def _cpu_function(workload: CustomKernel, symbol: str) -> Lines:
    cpp = workload.spec["language"] == "c++"

    def passed(place: int, argument: Argument) -> str:
        """Compilers check that floats are floats. Integers and halves have too many spellings for that."""
        address, dtype = f"tunefarm_arguments[{place}]", argument.dtype
        if argument.value is not None:
            builtin = f"_Float{dtype.bits}" if dtype.conversion else f"__{dtype.upper()}_TYPE__"
            return f"*({dtype.c_type if dtype.is_float and not dtype.conversion else builtin} *){address}"
        if dtype.is_float and not dtype.conversion and (cpp or len(argument.shape) < 2):  # C may take a[][n].
            return f"({dtype.c_type} *){address}"
        return f"tunefarm_any{{{address}}}" if cpp else address

    numbered = list(enumerate(workload.arguments))
    body = [
        f"__builtin_memset(tunefarm_arguments[{place}], 0, {one.size_bytes});" for place, one in numbered if one.zeroed
    ]
    body += [f"{workload.spec['kernel']}({', '.join(passed(*one) for one in numbered)});", "return 0;"]
    if cpp:
        opening = [f"{_ANY_POINTER} {{ return (tunefarm_T *)tunefarm_p; }} }};", 'extern "C"']
    else:
        strict = ("implicit-function-declaration", "incompatible-pointer-types", "int-conversion")
        opening = [f'#pragma GCC diagnostic error "-W{warning}"' for warning in strict]
    return [*opening, *function("", f"int {symbol}(void *const *tunefarm_arguments, void *tunefarm_workspace)", body)]


def _cuda_launcher(workload: CustomKernel, symbol: str, launch: Launch) -> Lines:
    """A scalar's place among the arguments holds its address on the host."""
    words, calls, entry = [], [], f"(const void *){launch.symbol}"
    for place, one in enumerate(workload.arguments):
        address = f"tunefarm_arguments[{place}]"
        if one.passed:
            words.append(f"(void *)&{address}" if one.value is None else address)
        if one.zeroed:
            calls.append(f"cudaMemsetAsync({address}, 0, {one.size_bytes}, tunefarm_stream)")
        if one.symbol:
            copy = f"{one.name}, {address}, {one.size_bytes}, 0, cudaMemcpyDeviceToDevice, tunefarm_stream"
            calls.append(f"cudaMemcpyToSymbolAsync({copy})")
    if launch.shared_bytes:
        attribute = f"{entry}, cudaFuncAttributeMaxDynamicSharedMemorySize, {launch.shared_bytes}"
        calls.append(f"cudaFuncSetAttribute({attribute})")
    sizes = f"dim3{launch.grid}, dim3{launch.block}"
    calls.append(f"cudaLaunchKernel({entry}, {sizes}, tunefarm_words, {launch.shared_bytes}, tunefarm_stream)")
    body = [f"void *tunefarm_words[] = {{{', '.join(words)}}};", "cudaError_t tunefarm_error = cudaSuccess;"]
    body += [*(f"if (!tunefarm_error) tunefarm_error = {call};" for call in calls), "return tunefarm_error;"]
    signature = f'extern "C" int {symbol}(void *const *tunefarm_arguments, void *, cudaStream_t tunefarm_stream)'
    return ["#ifndef __CUDACC_RTC__", *function("", signature, body)[:-1], "#endif", ""]
