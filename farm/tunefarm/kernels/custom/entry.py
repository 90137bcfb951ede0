"""The function through which callers reach a user's kernel.

Any word may be a macro, so the names that are added here all start with `tunefarm_`.
"""

from importlib import resources

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.schedule import Launch
from tunefarm.core.workload import Argument
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.text import Lines, function

POINTER_CHECK = '#pragma GCC diagnostic error "-Wincompatible-pointer-types"'
# Plain pointers are tried first, since overloads and templates are chosen by them.
_CPP_CALL = """\
using tunefarm_arrays::tunefarm_array;
using tunefarm_arrays::tunefarm_plain;
template <class... tunefarm_A> static auto tunefarm_call(int, tunefarm_A... tunefarm_a)
    -> decltype({0}(tunefarm_plain(tunefarm_a)...), void()) {{ {0}(tunefarm_plain(tunefarm_a)...); }}
template <class... tunefarm_A> static void tunefarm_call(long, tunefarm_A... tunefarm_a) {{ {0}(tunefarm_a...); }}
"""
# The bits that choose rounding, and whether subnormal numbers are flushed to zero.
_FLOAT_MODE = {
    "x86_64": ("__builtin_ia32_stmxcsr()", "if ((__builtin_ia32_stmxcsr() ^ {0}) >> 6) __builtin_ia32_ldmxcsr({0});"),
    "aarch64": (
        '__extension__({ unsigned long tunefarm_r; __asm__ volatile("mrs %0, fpcr" : "=r"(tunefarm_r)); tunefarm_r; })',
        '__asm__ volatile("msr fpcr, %0" : : "r"({0}) : "memory");',
    ),
}


def cpu_prelude(workload: CustomKernel) -> Lines:
    """What `cpu_function` needs, which goes ahead of the job's macros."""
    return [resources.files(__package__).joinpath("arrays.hpp").read_text()] if _is_modern_cpp(workload) else []


def cpu_function(workload: CustomKernel, symbol: str, isa: Isa) -> Lines:
    """It leaves the caller's floating-point mode as it was, whatever the kernel sets."""
    kernel, modern, (read_mode, write_mode) = (
        workload.spec["kernel"],
        _is_modern_cpp(workload),
        _FLOAT_MODE[isa.machine],
    )
    numbered = list(enumerate(workload.arguments))
    passed = ", ".join(_passed(f"tunefarm_arguments[{place}]", one, workload) for place, one in numbered)
    body = [
        f"const unsigned long tunefarm_mode = {read_mode};",
        *(
            f"__builtin_memset(tunefarm_arguments[{place}], 0, {one.size_bytes});"
            for place, one in numbered
            if one.zeroed
        ),
        f"tunefarm_call(0, {passed});" if modern else f"{kernel}({passed});",
        write_mode.format("tunefarm_mode"),
        "return 0;",
    ]
    if workload.spec["language"] == "c++":
        opening = [*([_CPP_CALL.format(kernel)] if modern else []), 'extern "C"']
    else:
        strict = ("implicit-function-declaration", "int-conversion")
        opening = [*(f'#pragma GCC diagnostic error "-W{warning}"' for warning in strict), POINTER_CHECK]
    return [*opening, *function("", f"int {symbol}(void *const *tunefarm_arguments, void *tunefarm_workspace)", body)]


def _is_modern_cpp(workload: CustomKernel) -> bool:
    flags = workload.spec.get("flags", ())
    return workload.spec["language"] == "c++" and not any(flag.endswith(("++98", "++03")) for flag in flags)


def _passed(address: str, argument: Argument, workload: CustomKernel) -> str:
    """Compilers check that floats are floats. Integers and halves have too many spellings for that."""
    dtype = argument.dtype
    checked = dtype.is_float and not dtype.conversion
    if argument.value is not None:
        builtin = f"_Float{dtype.bits}" if dtype.conversion else f"__{dtype.upper()}_TYPE__"
        return f"*({dtype.c_type if checked else builtin} *){address}"
    typed = f"({dtype.c_type} *){address}" if checked else address
    if _is_modern_cpp(workload):
        return f"tunefarm_array<{dtype.c_type if checked else 'void'}>{{{typed}}}"
    return address if workload.spec["language"] == "c" and len(argument.shape) > 1 else typed  # C may take a[][n].


def cuda_launcher(workload: CustomKernel, symbol: str, launch: Launch) -> Lines:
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
