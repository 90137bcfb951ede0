"""The CUDA template for depthwise convolutions. A thread has a few adjacent outputs in each of a few rows."""

import math
from dataclasses import replace

from tunefarm.core.index import Index, Variable, ceil_div, largest
from tunefarm.core.operators.convolution.workload import NHWC, Convolution
from tunefarm.core.schedule import Config, Entrypoint, Launch, Resources
from tunefarm.core.sizes import BATCH
from tunefarm.core.target import Target
from tunefarm.kernels.accessor import Accessor, Place
from tunefarm.kernels.convolution_view import depthwise_tensors
from tunefarm.kernels.cuda.access import V, element, printer, read, write
from tunefarm.kernels.cuda.cycles import LAUNCH_CYCLES, STREAMED_BYTES_A_CYCLE
from tunefarm.kernels.cuda.entry import assemble, checked_limits, kernel, kernel_parameters, symbol_of, variant_of
from tunefarm.kernels.cuda.packing import Packer, packer_of
from tunefarm.kernels.cuda.text import unrolled
from tunefarm.kernels.space import Knob, Source, Space, knob_features
from tunefarm.kernels.text import Lines, bare, block, guarded

_LOADS_A_CYCLE, _THREADS_TO_FILL_AN_SM = 16, 512
_MAX_UNROLLED_TAPS = {"s": 11, "r": 3}


class CudaDepthwise(Space):
    template = "cuda.depthwise"
    version = 1

    def __init__(self, workload: Convolution, target: Target) -> None:
        checked_limits(workload, target)
        self.workload = workload = workload.simplified()
        self.sm, self.sms = target.properties["sm"], target.properties["sms"]
        self._tensors, self._along = depthwise_tensors(workload), "channel" if workload.layout == NHWC else "x"
        self._sizes = {axis: largest(size) for axis, size in self._tensors["out"].extents.items()}
        if workload.constant:  # Packing puts the channels last.
            steps = {"channel": 1, "s": workload.channels, "r": workload.channels * self._sizes["s"]}
            index_map = {axis: Variable(axis) * steps.get(axis, 0) for axis in self._sizes}
            self._tensors["b"] = replace(self._tensors["b"], index_map=index_map)
        self.knobs = (
            Knob("block_threads", (64, 128, 256)),
            Knob("store_bytes", (4, 8, 16)),
            Knob("thread_rows", (1, 2, 4)),
        )

    def default(self) -> Config:
        start = self.adapt({"block_threads": 128, "store_bytes": 16, "thread_rows": 1})
        return self.best_guess([start], ("store_bytes", "thread_rows"))

    def _width(self, config: Config) -> int:
        return self._tensors["out"].widest_access(self._along, int(config["store_bytes"]))

    def _access(self, tensor: Accessor, width: int) -> int:
        """How many of a thread's adjacent elements it loads at once."""
        return math.gcd(width, tensor.widest_access(self._along, 16))

    def _levels(self, config: Config) -> dict[str, tuple[int, int]]:
        """The axes that threads count through in one image, innermost first, each with its count and its step."""
        steps = {"y": int(config["thread_rows"]), self._along: self._width(config)}
        axes = self.workload.laid_out("image", "channel", "yx")[:0:-1]
        return {axis: (ceil_div(self._sizes[axis], steps.get(axis, 1)), steps.get(axis, 1)) for axis in axes}

    def _count(self, config: Config) -> Index:
        """The threads that have work."""
        return self.workload.batch_size * math.prod(count for count, _ in self._levels(config).values())

    def repair(self, config: Config) -> Config:
        fixed = {**config, "store_bytes": max(4, self._width(config) * self.workload.out_dtype.item_bytes)}
        self.lower_to(fixed, "thread_rows", self._sizes["y"])
        return fixed

    def estimate(self, config: Config) -> float:
        threads, width = largest(self._count(config)), self._width(config)
        a, b = (width / self._access(self._tensors[name], width) for name in "ab")
        loads = threads * self.workload.taps * (a * int(config["thread_rows"]) + b)
        work = max(self.workload.moved_bytes / STREAMED_BYTES_A_CYCLE, loads / _LOADS_A_CYCLE)
        return LAUNCH_CYCLES / (LAUNCH_CYCLES + work / min(self.sms, threads / _THREADS_TO_FILL_AN_SM))

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        own = self.common_features(config, threads=largest(self._count(config)), taps=self.workload.taps)
        return knob_features(config) | own | {"channels_last": self._along == "channel", "sm": self.sm, "sms": self.sms}

    def describe(self, config: Config) -> list[str]:
        work = f"{self._width(config)} adjacent outputs in each of {config['thread_rows']} rows"
        return [f"Each of a block's {config['block_threads']} threads computes {work}."]

    def render(self, config: Config) -> Source:
        workload, threads, width = self.workload, int(config["block_threads"]), self._width(config)
        symbol, blocks = symbol_of(workload), ceil_div(self._count(config), threads)
        launch = Launch(f"{symbol}_convolve", (largest(blocks), 1, 1), (threads, 1, 1), 0)
        own, below = Variable("own"), 1
        body = [f"const Index own = (Index)blockIdx.x * {threads} + threadIdx.x;"]
        body.append(f"if (own >= {self._count(config)}) return;")
        for axis, (count, step) in self._levels(config).items():
            body.append(f"const Index {axis} = {own // below % count * step};")
            below *= count
        body += [f"const Index image = {own // below};", *self._outputs(int(config["thread_rows"]), width)]
        packer = self._packer() if workload.constant else Packer()
        alignments = tuple(self._access(one, width) * one.item_bytes for one in self._tensors.values())
        entrypoint = Entrypoint(symbol, 0, (f"sm_{self.sm}",), (launch,), alignments, packer.packing)
        variant = variant_of(workload, [launch], [blocks], {BATCH: (2,)})
        source = kernel(launch, kernel_parameters(workload), body)
        return assemble(workload, config, entrypoint, [], source, variant, packer=packer.source)

    def _packer(self) -> Packer:
        channels, taps = self.workload.channels, self.workload.taps
        copy = f"if (i < {channels * taps}) packed[i] = b[i % {channels} * {taps} + i / {channels}];"
        return packer_of(self.workload, self.workload.dtype, channels * taps, [copy])

    def _values(self, name: str, width: int, place: Place) -> Lines:
        """Declares the array `NAME_floats`, of adjacent elements."""
        tensor, part = self._tensors[name], Variable("part")
        access = self._access(tensor, width)
        each = read(tensor, access, {**place, self._along: place[self._along] + part})
        each += unrolled(V.name, access, [f"{name}_floats[{part + V}] = {bare(element(tensor))};"])
        return [f"float {name}_floats[{width}];", *unrolled("part", width, each, access)]

    def _outputs(self, rows: int, width: int) -> Lines:
        place: Place = {
            "y": Variable("y") + Variable("row"),
            **{one: Variable(one) for one in ("image", "channel", "x")},
        }
        last_start = (ceil_div(self._sizes["y"], rows) - 1) * rows
        exists = self._tensors["out"].inside({"y": Variable("y", high=last_start) + Variable("row", high=rows - 1)})
        tap = {**place, "r": Variable("r"), "s": Variable("s")}
        products = unrolled(V.name, width, [f"sums[row][{V}] += a_floats[{V}] * b_floats[{V}];"])
        step = self._values("b", width, {**tap, "y": 0})
        step += unrolled("row", rows, guarded(exists, [*self._values("a", width, tap), *products]))
        for name, most in _MAX_UNROLLED_TAPS.items():
            count = self._sizes[name]
            loop = block(f"for (int {name} = 0; {name} < {count}; {name}++)", step)
            step = [f"#pragma unroll {count if count <= most else 1}", *loop]
        operands = {name: f"{name}_floats[{V}]" for name in self.workload.epilogue_operands}
        steps = [f"value = {bare(printer(one.tree, 'value', operands))};" for one in self.workload.epilogue]
        finish = [line for name in operands for line in self._values(name, width, place)]
        finish += write(self._tensors["out"], width, place, [f"float value = sums[row][{V}];", *steps], "value")
        return [f"float sums[{rows}][{width}] = {{}};", *step, *unrolled("row", rows, guarded(exists, finish))]
