"""The example programs of an export: one for a CPU kernel, and one for a CUDA kernel."""

import math

from tunefarm.core.workload import Argument
from tunefarm.formats.c_interface import C_TYPES, HEADER
from tunefarm.formats.manifest import Listing

_NVCC_NOTE = f" *\n * sm_70 needs CUDA 12's nvcc. For another GPU, take its sm and its source from {HEADER}.\n"
_ONES = {"float32": "1.0f", "float16": "0x3c00"}


def example_name(listing: Listing) -> str:
    return "example.cu" if listing.entrypoint.sm else "example.c"


def render_example(listing: Listing) -> str:
    return _on_gpu(listing) if listing.entrypoint.sm else _on_cpu(listing)


def _opening(listing: Listing, command: str, note: str = "") -> str:
    return f"""\
/* Runs {listing.workload} on arrays of ones. In this folder:
 *
 *   {command} -o example && ./example
{note} */
#include <stdio.h>
#include <stdlib.h>

#include "{HEADER}"
"""


def _arrays(listing: Listing) -> list[Argument]:
    return [one for one in listing.workload.arguments if one.value is None]


def _fill(listing: Listing) -> str:
    return "".join(
        f"    for (size_t i = 0; i < {math.prod(one.shape)}; i++) {one.name}[i] = {_ONES.get(one.dtype, 1)};\n"
        for one in _arrays(listing)
        if one.role != "out"
    )


def _show(listing: Listing) -> str:
    out = next(one for one in reversed(_arrays(listing)) if one.role != "in")
    shown, cast = ("0x%04x (float16)", "") if out.dtype == "float16" else ("%g", "(double)")
    return f'printf("{out.name}[0] = {shown}\\n", {cast}{out.name}[0]);'


def _passed(listing: Listing) -> str:
    return ", ".join([*(one.name if one.pack_order is None else "packed" for one in _arrays(listing)), "workspace"])


def _scratch(listing: Listing) -> dict[str, str]:
    """Each buffer that is no argument, with its size."""
    names = ["workspace", *["packed"] * bool(listing.entrypoint.packing)]
    return {name: f"{listing.entrypoint.symbol.upper()}_{name.upper()}_BYTES + 64" for name in names}


def _pack(listing: Listing, call: str) -> str:
    if (place := listing.workload.constant_place) is None:
        return ""
    both = f"    void *const both[] = {{{listing.workload.arguments[place].name}, packed}};\n"
    return f"{both}    {call.format(f'{listing.entrypoint.symbol}_pack')}; /* Once for each constant. */\n"


def _on_cpu(listing: Listing) -> str:
    names = [*(one.name for one in _arrays(listing)), *_scratch(listing)]
    allocations = [f"    {C_TYPES[one.dtype]} *{one.name} = malloc({one.size_bytes});\n" for one in _arrays(listing)]
    allocations += [f"    void *{name} = aligned_alloc(64, {size});\n" for name, size in _scratch(listing).items()]
    return f"""\
{_opening(listing, f"cc example.c ./{listing.binary}")}
int main(void) {{
{"".join(allocations)}    if ({" || ".join(f"!{name}" for name in names)}) return 1;
{_fill(listing)}{_pack(listing, "{}(both, NULL)")}
    int status = {listing.entrypoint.symbol}_call({_passed(listing)});
    if (status == 0) {_show(listing)}
    {" ".join(f"free({name});" for name in names)}
    return status;
}}
"""


def _on_gpu(listing: Listing) -> str:
    names = [*(one.name for one in _arrays(listing)), *_scratch(listing)]
    allocations = [
        f"    {C_TYPES[one.dtype]} *{one.name};\n    check(cudaMallocManaged(&{one.name}, {one.size_bytes}));\n"
        for one in _arrays(listing)
    ]
    allocations += [
        f"    void *{name};\n    check(cudaMalloc(&{name}, {size}));\n" for name, size in _scratch(listing).items()
    ]
    return f"""\
{_opening(listing, f"nvcc -arch=sm_{listing.entrypoint.sm} example.cu {listing.data['source']}", _NVCC_NOTE)}
static void check(int status) {{
    if (status == 0) return;
    fprintf(stderr, "%s\\n", cudaGetErrorString((cudaError_t)status));
    exit(1);
}}

int main() {{
{"".join(allocations)}{_fill(listing)}
    cudaStream_t stream;
    check(cudaStreamCreate(&stream));
{_pack(listing, "check({}(both, NULL, stream))")}\
    check({listing.entrypoint.symbol}_call({_passed(listing)}, stream));
    check(cudaStreamSynchronize(stream));
    {_show(listing)}
    {" ".join(f"cudaFree({name});" for name in names)}
    return 0;
}}
"""
