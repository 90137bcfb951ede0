"""Convolutions on the CUDA contraction templates, as an implicit GEMM, which only needs their views."""

from tunefarm.core.operators.convolution.workload import NCHW, Convolution
from tunefarm.core.schedule import Config
from tunefarm.core.target import Target
from tunefarm.kernels.convolution_view import convolution_view
from tunefarm.kernels.cuda.contraction.plan import Plan
from tunefarm.kernels.cuda.contraction.space import CudaProduct
from tunefarm.kernels.cuda.convolution.depthwise import CudaDepthwise
from tunefarm.kernels.space import Knob, Space
from tunefarm.kernels.view import View


class CudaConvolution(CudaProduct[Convolution]):
    def _view(self) -> View:
        """Stores are wide along the columns, but only the rows may have a range."""
        by_pixels = self.workload.layout == NCHW and not self.workload.ranges
        return convolution_view(self.workload, pixels_as_columns=by_pixels)

    def _packing_knobs(self, target: Target) -> list[Knob]:
        """Filters already lie along the depth, as tensor cores like them."""
        return [Knob("pack_along", ("depth",))] if self.workload.constant else []

    def plan(self, config: Config) -> Plan:
        return Plan(self.workload, self.view, self.sm, config)


def convolution_space(workload: Convolution, target: Target) -> Space:
    return (CudaDepthwise if workload.is_depthwise else CudaConvolution)(workload, target)
