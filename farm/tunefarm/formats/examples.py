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


def _fill(inputs: list[Argument]) -> str:
    return "".join(
        f"    for (size_t i = 0; i < {math.prod(one.shape)}; i++) {one.name}[i] = {_ONES[one.dtype]};\n"
        for one in inputs
    )


def _show(out: Argument) -> str:
    shown = "%g" if out.dtype == "float32" else "0x%04x (float16)"
    return f'printf("out[0] = {shown}\\n", out[0]);'


def _on_cpu(listing: Listing) -> str:
    symbol, (*inputs, out) = listing.entrypoint.symbol, listing.workload.arguments
    names = [*(argument.name for argument in (*inputs, out)), "workspace"]
    allocations = "".join(
        f"    {C_TYPES[one.dtype]} *{one.name} = malloc({one.size_bytes});\n" for one in (*inputs, out)
    )
    return f"""\
{_opening(listing, f"cc example.c ./{listing.binary}")}
int main(void) {{
{allocations}    void *workspace = aligned_alloc(64, {symbol.upper()}_WORKSPACE_BYTES + 64);
    if ({" || ".join(f"!{name}" for name in names)}) return 1;
{_fill(inputs)}
    int status = {symbol}_call({", ".join(names)});
    if (status == 0) {_show(out)}

    {" ".join(f"free({name});" for name in names)}
    return status;
}}
"""


def _on_gpu(listing: Listing) -> str:
    symbol, (*inputs, out) = listing.entrypoint.symbol, listing.workload.arguments
    names = [*(argument.name for argument in (*inputs, out)), "workspace"]
    allocations = "".join(
        f"    {C_TYPES[one.dtype]} *{one.name};\n    check(cudaMallocManaged(&{one.name}, {one.size_bytes}));\n"
        for one in (*inputs, out)
    )
    return f"""\
{_opening(listing, f"nvcc -arch=sm_{listing.entrypoint.sm} example.cu {listing.data['source']}", _NVCC_NOTE)}
static void check(int status) {{
    if (status == 0) return;
    fprintf(stderr, "%s\\n", cudaGetErrorString((cudaError_t)status));
    exit(1);
}}

int main() {{
{allocations}    void *workspace;
    check(cudaMalloc(&workspace, {symbol.upper()}_WORKSPACE_BYTES + 64));
{_fill(inputs)}
    cudaStream_t stream;
    check(cudaStreamCreate(&stream));
    check({symbol}_call({", ".join(names)}, stream));
    check(cudaStreamSynchronize(stream));
    {_show(out)}

    {" ".join(f"cudaFree({name});" for name in names)}
    return 0;
}}
"""
