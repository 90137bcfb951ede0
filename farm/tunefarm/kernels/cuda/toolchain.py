"""The CUDA backend's templates, compiler and probes."""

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
from tunefarm.core.target import Target
from tunefarm.core.trial import Measurement
from tunefarm.core.workload import Workload
from tunefarm.kernels.cuda.attention.space import CudaAttention
from tunefarm.kernels.cuda.compiler import compile_source
from tunefarm.kernels.cuda.contraction.space import TENSOR_TEMPLATE, CudaContraction
from tunefarm.kernels.cuda.convolution.depthwise import CudaDepthwise
from tunefarm.kernels.cuda.convolution.space import convolution_space
from tunefarm.kernels.cuda.joining import join_variants
from tunefarm.kernels.cuda.narrow.space import CudaNarrowContraction, has_narrow_weight
from tunefarm.kernels.cuda.nvrtc import find_nvrtc
from tunefarm.kernels.cuda.probes import render_memory_probe, render_peak_probe
from tunefarm.kernels.cuda.rotary import CudaRotary
from tunefarm.kernels.cuda.rows import CudaRows
from tunefarm.kernels.custom.cuda_compiler import compile_custom
from tunefarm.kernels.custom.space import CudaCustom
from tunefarm.kernels.space import Source, Space
from tunefarm.kernels.toolchain import Toolchain


def _contraction_space(workload: Contraction, target: Target) -> Space:
    return (CudaNarrowContraction if has_narrow_weight(workload) else CudaContraction)(workload, target)


class CudaToolchain(Toolchain):
    spaces: ClassVar = {
        Contraction: _contraction_space,
        Convolution: convolution_space,
        Rotary: CudaRotary,
        RowOperator: CudaRows,
        Attention: CudaAttention,
        CustomKernel: CudaCustom,
    }
    templates: ClassVar = {
        **{
            space.template: space.version
            for space in (CudaContraction, CudaNarrowContraction, CudaDepthwise, CudaRows, CudaRotary, CudaAttention)
        },
        TENSOR_TEMPLATE: CudaContraction.version,
    }

    def check(self) -> None:
        find_nvrtc(self.target.properties["sm"])

    def compile(self, source: Source) -> Build | Measurement:
        if source.custom:
            return compile_custom(source, source.custom, self.target)
        return compile_source(source, self.target)

    def join(self, workload: Workload, variants: Sequence[tuple[Config, Source]], table: Sequence[TableRow]) -> Source:
        return join_variants(workload, variants, table)

    def peak_probe(self, workload: Workload) -> tuple[Source, int]:
        return render_peak_probe(self.target, workload.arithmetic)

    def memory_probe(self, workload: Workload) -> Source:
        return render_memory_probe(self.target, workload)
