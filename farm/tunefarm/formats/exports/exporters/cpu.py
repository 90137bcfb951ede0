"""An export's CPU kernels: C source, shared libraries, and an example program in C."""

from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.index import ceil_div
from tunefarm.core.schedule import Entrypoint
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.exporters.exporter import Example, Exporter
from tunefarm.formats.exports.manifest import Listing
from tunefarm.kernels.cpu.compiler import link_sources
from tunefarm.kernels.cpu.isa import isa_requiring
from tunefarm.kernels.custom.cpu_compiler import assembly_of


class CpuExporter(Exporter):
    binary_suffix, library_suffix, example_name = "so", "so", "example.c"

    def source_suffix(self, workload: Workload) -> str:
        return "cpp" if workload.to_spec().get("language") == "c++" else "c"

    def linked_file(self, listing: Listing) -> str:
        return listing.binary

    def library(self, path: Path, listings: Sequence[Listing]) -> bytes:
        isa = isa_requiring(listings[0].entrypoint.requires)
        threads = max(listing.workload.threads for listing in listings)
        return link_sources([path.with_name(listing.data["source"]).absolute() for listing in listings], isa, threads)

    def assembly(self, text: str, workload: CustomKernel, entrypoint: Entrypoint) -> str | None:
        return assembly_of(text, workload, isa_requiring(entrypoint.requires))

    def example(self, listing: Listing) -> str:
        example = Example(listing)
        step, lines = example.alignment, []
        for one in example.arrays:
            size_bytes = ceil_div(one.size_bytes, step) * step
            lines.append(f"    {one.dtype.header_type} *{one.name} = aligned_alloc({step}, {size_bytes});\n")
        lines += [f"    void *{name} = aligned_alloc(64, {size});\n" for name, size in example.scratch.items()]
        return f"""\
{example.opening(f"cc example.c ./{listing.binary}")}
int main(void) {{
{"".join(lines)}    if ({" || ".join(f"!{name}" for name in example.buffers)}) return 1;
{example.fill()}{example.pack("{}(both, NULL)")}
    int status = {listing.entrypoint.symbol}_call({example.passed()});
    if (status == 0) {example.show()}
    {" ".join(f"free({name});" for name in example.buffers)}
    return status;
}}
"""
