"""An export's CUDA kernels: source with launchers for nvcc, cubins, and an example program in CUDA."""

from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.schedule import Entrypoint
from tunefarm.core.trial import Measurement
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.exporters.exporter import Example, Exporter
from tunefarm.formats.exports.manifest import HEADER, Listing
from tunefarm.kernels.custom.cuda_compiler import run_nvrtc
from tunefarm.kernels.custom.source import NVCC_FLAG

_NVCC_NOTE = f" *\n * sm_70 needs CUDA 12's nvcc. For another GPU, take its sm and its source from {HEADER}.\n"


class CudaExporter(Exporter):
    binary_suffix, library_suffix, example_name = "cubin", "cu", "example.cu"
    parameters = (("struct CUstream_st *", "stream"),)

    def source_suffix(self, workload: Workload) -> str:
        return "cu"

    def linked_file(self, listing: Listing) -> str:
        return str(listing.data["source"])

    def library(self, path: Path, listings: Sequence[Listing]) -> bytes:
        command = f"nvcc -arch=sm_{listings[0].entrypoint.sm} -shared -Xcompiler -fPIC {path.name} -o {path.stem}.so"
        parts = (
            f'namespace kernel{number} {{\n#include "{one.data["source"]}"\n}}\n' for number, one in enumerate(listings)
        )
        return f"/* All the kernels for one target:\n *\n *   {command}\n */\n{''.join(parts)}".encode()

    def assembly(self, text: str, workload: CustomKernel, entrypoint: Entrypoint) -> str | None:
        compiled = run_nvrtc(text, workload, entrypoint.sm)
        return None if isinstance(compiled, Measurement) else compiled.ptx or None

    def example(self, listing: Listing) -> str:
        example, flags = Example(listing), f" {NVCC_FLAG}" if listing.workload.custom else ""
        lines = [
            f"    {one.dtype.header_type} *{one.name};\n    check(cudaMallocManaged(&{one.name}, {one.size_bytes}));\n"
            for one in example.arrays
        ]
        for name, size in example.scratch.items():
            lines.append(f"    void *{name};\n    check(cudaMalloc(&{name}, {size}));\n")
        return f"""\
{example.opening(f"nvcc -arch=sm_{listing.entrypoint.sm}{flags} example.cu {listing.data['source']}", _NVCC_NOTE)}
static void check(int status) {{
    if (status == 0) return;
    fprintf(stderr, "%s\\n", cudaGetErrorString((cudaError_t)status));
    exit(1);
}}

int main() {{
{"".join(lines)}{example.fill()}
    cudaStream_t stream;
    check(cudaStreamCreate(&stream));
{example.pack("check({}(both, NULL, stream))")}\
    check({listing.entrypoint.symbol}_call({example.passed()}, stream));
    check(cudaStreamSynchronize(stream));
    {example.show()}
    {" ".join(f"cudaFree({name});" for name in example.buffers)}
    return 0;
}}
"""
