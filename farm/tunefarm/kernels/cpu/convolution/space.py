"""Convolutions on the CPU contraction template, which only needs their views."""

from tunefarm.core.operators.convolution.workload import NCHW, Convolution
from tunefarm.core.schedule import Value
from tunefarm.core.target import Target
from tunefarm.kernels.convolution_view import convolution_view
from tunefarm.kernels.cpu.contraction.plan import Plan, packs_windows
from tunefarm.kernels.cpu.contraction.space import CpuProduct
from tunefarm.kernels.cpu.convolution.depthwise_space import CpuDepthwise
from tunefarm.kernels.space import Space
from tunefarm.kernels.view import View


class CpuConvolution(CpuProduct[Convolution]):
    def _useful_views(self) -> dict[str, View]:
        """Vectors run along the output's last axis, or along the other if that one is short or is the pixels."""
        by_pixels = self.workload.layout == NCHW
        plain, swapped = (convolution_view(self.workload, pixels_as_columns=one) for one in (by_pixels, not by_pixels))
        views, narrow = {"columns": plain}, plain.extents["column"] < 4 * self.isa.lanes
        if (narrow or by_pixels) and plain.extents["row"] > 1:
            views["rows"] = swapped
        return views | ({"depth": plain} if narrow and plain.extents["depth"] > 1 else {})

    def _ranged_view(self) -> View:
        return convolution_view(self.workload, pixels_as_columns=False)

    def _fit_packing(self, config: dict[str, Value]) -> None:
        super()._fit_packing(config)
        view = self.views[str(config["vectorise"])]
        if packs_windows(view.left, "depth", "row"):
            config["pack_left"] = True
        if packs_windows(view.right, "column", "depth"):
            config["pack_right"] = "ahead"

    def _fit_prefetches(self, config: dict[str, Value], plan: Plan) -> None:
        super()._fit_prefetches(config, plan)
        if packs_windows(plan.view.right, "column", "depth"):  # Its next block is mostly the same cache lines.
            config["prefetch_block"] = False


def convolution_space(workload: Convolution, target: Target) -> Space:
    return (CpuDepthwise if workload.is_depthwise else CpuConvolution)(workload, target)
