"""The CPU backend's templates, compiler and probes."""

from collections.abc import Sequence
from typing import ClassVar

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.dispatch import TableRow
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.operators.convolution.workload import Convolution
from tunefarm.core.operators.rotary.workload import Rotary
from tunefarm.core.operators.rows.workload import RowOperator
from tunefarm.core.schedule import Build, Config
from tunefarm.core.trial import Measurement
from tunefarm.core.workload import Workload
from tunefarm.kernels.cpu.attention.decoding_space import CpuDecodingAttention, attention_space
from tunefarm.kernels.cpu.attention.space import CpuAttention
from tunefarm.kernels.cpu.compiler import compile_source, find_compiler
from tunefarm.kernels.cpu.contraction.narrow_space import CpuNarrowContraction, contraction_space
from tunefarm.kernels.cpu.contraction.space import CpuContraction
from tunefarm.kernels.cpu.convolution.depthwise_space import CpuDepthwise
from tunefarm.kernels.cpu.convolution.space import convolution_space
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.cpu.joining import join_variants
from tunefarm.kernels.cpu.probes import render_memory_probe, render_peak_probe
from tunefarm.kernels.cpu.rotary import CpuRotary
from tunefarm.kernels.cpu.rows import CpuRows
from tunefarm.kernels.custom.cpu_compiler import compile_custom
from tunefarm.kernels.custom.space import CpuCustom
from tunefarm.kernels.space import Source
from tunefarm.kernels.toolchain import Toolchain


class CpuToolchain(Toolchain):
    spaces: ClassVar = {
        Contraction: contraction_space,
        Convolution: convolution_space,
        Rotary: CpuRotary,
        RowOperator: CpuRows,
        Attention: attention_space,
        CustomKernel: CpuCustom,
    }
    templates: ClassVar = {
        space.template: space.version
        for space in (
            CpuContraction,
            CpuNarrowContraction,
            CpuDepthwise,
            CpuRows,
            CpuRotary,
            CpuAttention,
            CpuDecodingAttention,
        )
    }

    def check(self) -> None:
        find_compiler(isa_of(self.target))

    def compile(self, source: Source) -> Build | Measurement:
        if source.custom:
            return compile_custom(source, source.custom, isa_of(self.target))
        return compile_source(source, isa_of(self.target))

    def join(self, workload: Workload, variants: Sequence[tuple[Config, Source]], table: Sequence[TableRow]) -> Source:
        return join_variants(workload, isa_of(self.target), variants, table)

    def peak_probe(self, workload: Workload) -> tuple[Source, int]:
        return render_peak_probe(isa_of(self.target), workload.threads)

    def memory_probe(self, workload: Workload) -> Source:
        return render_memory_probe(isa_of(self.target), workload)
