"""The CUDA template for rotary embeddings. A thread turns a few adjacent pairs of one head."""

import math
from dataclasses import replace

from tunefarm.core.index import Index, Variable, ceil_div, largest
from tunefarm.core.operators.rotary.workload import Rotary
from tunefarm.core.schedule import Config, Entrypoint, Launch, Resources
from tunefarm.core.sizes import ROWS
from tunefarm.core.target import Target
from tunefarm.kernels.accessor import Place
from tunefarm.kernels.cuda.access import element, read, write
from tunefarm.kernels.cuda.cycles import LAUNCH_CYCLES, STREAMED_BYTES_A_CYCLE
from tunefarm.kernels.cuda.entry import assemble, checked_limits, kernel, kernel_parameters, symbol_of, variant_of
from tunefarm.kernels.space import Knob, Source, Space, knob_features
from tunefarm.kernels.text import Lines, block
from tunefarm.kernels.view import rotary_tensors


class CudaRotary(Space):
    template = "cuda.rotary"
    version = 1

    def __init__(self, workload: Rotary, target: Target) -> None:
        checked_limits(workload, target)
        self.workload, self._tensors = workload, rotary_tensors(workload)
        self.sm, self.sms = target.properties["sm"], target.properties["sms"]
        self.knobs = (Knob("block_threads", (64, 128, 256)), Knob("load_bytes", (4, 8, 16)))

    def default(self) -> Config:
        return self.adapt({"block_threads": 128, "load_bytes": 16})

    def _width(self, config: Config) -> int:
        return min(one.widest_access("column", int(config["load_bytes"])) for one in self._tensors.values())

    def _count(self, config: Config) -> Index:
        """The threads that have work."""
        return self.workload.num_rows * (self.workload.heads * self.workload.columns // 2 // self._width(config))

    def repair(self, config: Config) -> Config:
        return {**config, "load_bytes": max(4, self._width(config) * self.workload.dtype.item_bytes)}

    def estimate(self, config: Config) -> float:
        blocks = ceil_div(largest(self._count(config)), int(config["block_threads"]))
        moving = self.workload.moved_bytes / (STREAMED_BYTES_A_CYCLE * min(self.sms, blocks))
        return LAUNCH_CYCLES / (LAUNCH_CYCLES + moving * (1 + 2 / int(config["load_bytes"])))

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        own = self.common_features(config, elements=math.prod(self.workload.extents))
        return knob_features(config) | own | {"sm": self.sm, "sms": self.sms}

    def describe(self, config: Config) -> list[str]:
        return [f"Each of a block's {config['block_threads']} threads turns {self._width(config)} adjacent pairs."]

    def render(self, config: Config) -> Source:
        workload, threads, width = self.workload, int(config["block_threads"]), self._width(config)
        symbol, blocks = symbol_of(workload), ceil_div(self._count(config), threads)
        launch = Launch(f"{symbol}_turn", (largest(blocks), 1, 1), (threads, 1, 1), 0)
        own, each = Variable("own"), workload.columns // 2 // width
        body = [
            f"const Index own = (Index)blockIdx.x * {threads} + threadIdx.x;",
            f"if (own >= {self._count(config)}) return;",
            f"const Index row = {own // (each * workload.heads)}, head = {own // each % workload.heads};",
            f"const Index at = {own % each * width};",
            *self._rotate(0, width),
            *self._rotate(1, width),
        ]
        alignments = (width * workload.dtype.item_bytes,) * len(workload.arguments)
        entrypoint = Entrypoint(symbol, 0, (f"sm_{self.sm}",), (launch,), alignments)
        variant = variant_of(workload, [launch], [blocks], {ROWS: (2,)})
        return assemble(workload, config, entrypoint, [], kernel(launch, kernel_parameters(workload), body), variant)

    def _rotate(self, half: int, width: int) -> Lines:
        x, cos, sin, out = self._tensors.values()
        place: Place = {"row": Variable("row"), "head": Variable("head"), "half": half, "column": Variable("at")}
        other = [
            f"const auto *partner = {x.name};",
            *read(replace(x, name="partner"), width, {**place, "half": 1 - half}),
        ]
        loads = [*(line for one in (x, cos, sin) for line in read(one, width, place)), *other]
        turned = f"{'+' if half else '-'} {element(replace(x, name='partner'))} * {element(sin)}"
        return block("", [*loads, *write(out, width, place, [], f"{element(x)} * {element(cos)} {turned}")])
