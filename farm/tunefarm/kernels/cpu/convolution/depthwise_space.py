"""The CPU template for depthwise convolutions: its knobs, limits, default and features."""

from tunefarm.core.index import ceil_div, largest
from tunefarm.core.operators.convolution.workload import NHWC, Convolution
from tunefarm.core.schedule import Config, Resources
from tunefarm.core.target import Target
from tunefarm.kernels.convolution_view import plane_of
from tunefarm.kernels.cpu.convolution.depthwise_source import ChannelsFirst, ChannelsLast
from tunefarm.kernels.cpu.entry import THREAD_START_CYCLES
from tunefarm.kernels.cpu.isa import FMA_LATENCY, isa_of
from tunefarm.kernels.space import Knob, Source, Space, knob_features

_TILE_START = 12


class CpuDepthwise(Space):
    template = "cpu.depthwise"
    version = 1

    def __init__(self, workload: Convolution, target: Target) -> None:
        self.workload, self.isa = workload.simplified(), isa_of(target)
        down, across = plane_of(workload)
        self._channels_last = last = self.workload.layout == NHWC
        self._positions = len(across.interior) if last else down.outputs
        self._length = workload.channels if last else across.outputs
        """The length of the axis that vectors run along."""
        tasks = largest(workload.batch_size) * (down.outputs if last else workload.channels)
        self._max_threads = min(workload.threads, tasks)
        self.knobs = (
            Knob("tile_positions", (1, 2, 3, 4, 5, 6, 8)),  # Along x where channels lie last, and otherwise along y.
            Knob("tile_vectors", (1, 2, 3, 4, 6, 8)),
            Knob("unroll_taps", (False, True)),
            Knob("parallel", (False, True) if workload.threads > 1 else (False,)),
        )

    def default(self) -> Config:
        start = self.adapt({"tile_positions": 4, "tile_vectors": 2, "unroll_taps": True})
        return self.best_guess([start], ("tile_positions", "tile_vectors", "parallel"))

    def repair(self, config: Config) -> Config:
        fixed, vectors = dict(config), ceil_div(self._length, self.isa.lanes)
        for name, most in (("tile_positions", self._positions), ("tile_vectors", vectors)):
            while int(fixed[name]) > most and self.lower(fixed, name):
                pass
        while int(fixed["tile_positions"]) * int(fixed["tile_vectors"]) + 4 > self.isa.registers:
            self.lower(fixed, "tile_positions", "tile_vectors")
        return fixed

    def _threads(self, config: Config) -> int:
        return self._max_threads if config["parallel"] else 1

    def estimate(self, config: Config) -> float:
        """Each FMA needs a load, and a tile's positions share the loads of the filters."""
        positions, vectors = int(config["tile_positions"]), int(config["tile_vectors"])
        threads, sums, taps = self._threads(config), positions * vectors, self.workload.taps
        tile = taps * max(FMA_LATENCY, (sums + vectors) / 2) + sums + _TILE_START
        ideal = self.workload.flops / (4 * self.isa.lanes)
        return ideal / (ideal * tile / (taps * sums / 2) / threads + THREAD_START_CYCLES * (threads > 1))

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        sizes = {"length": self._length, "pixels": self.workload.pixels, "taps": self.workload.taps}
        own = {"channels_last": self._channels_last, "lanes": self.isa.lanes}
        return knob_features(config) | self.common_features(config, **sizes) | own

    def describe(self, config: Config) -> list[str]:
        along = "the channels" if self._channels_last else "the rows of a padded copy of each channel"
        shared = [f"{threads} threads share the work."] if (threads := self._threads(config)) > 1 else []
        tile = f"{config['tile_positions']} × {config['tile_vectors']}"
        return [f"Vectors run along {along}, and a tile keeps {tile} of them in registers.", *shared]

    def render(self, config: Config) -> Source:
        kind = ChannelsLast if self._channels_last else ChannelsFirst
        return kind(self.workload, self.isa, config, self._threads(config)).render()
