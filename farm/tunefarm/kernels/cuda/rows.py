"""The CUDA template for softmax and the norms. Some warps share a row, and keep it in registers if it fits."""

import functools
import math
from collections.abc import Sequence

from tunefarm.core.elementwise import operands_of
from tunefarm.core.index import Variable, ceil_div, less, minimum
from tunefarm.core.operators.rows.workload import Norm, RowOperator
from tunefarm.core.schedule import Config, Entrypoint, Launch, Resources
from tunefarm.core.sizes import ROWS
from tunefarm.core.target import Target
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cuda.access import element, printer, read, write
from tunefarm.kernels.cuda.cycles import LAUNCH_CYCLES, STREAMED_BYTES_A_CYCLE
from tunefarm.kernels.cuda.entry import assemble, checked_limits, kernel, kernel_parameters, symbol_of, variant_of
from tunefarm.kernels.cuda.text import NEGATIVE_INFINITY, WARP, device, unrolled
from tunefarm.kernels.space import Knob, Source, Space, knob_features
from tunefarm.kernels.text import Lines, bare, block, float_literal, guarded
from tunefarm.kernels.view import row_tensors

_MAX_THREADS = 512
_MAX_KEPT = 64
_PLACE = {"row": Variable("row"), "column": Variable("at")}
_tensors = functools.lru_cache(maxsize=64)(row_tensors)


class CudaRows(Space):
    template = "cuda.rows"
    version = 1

    def __init__(self, workload: RowOperator, target: Target) -> None:
        self.workload, self.limits = workload, checked_limits(workload, target)
        self.sm, self.sms = target.properties["sm"], target.properties["sms"]
        self.knobs = (
            Knob("row_warps", (1, 2, 4, 8, 16)),
            Knob("block_rows", (1, 2, 4, 8)),
            Knob("load_bytes", (4, 8, 16)),
            Knob("keep", (False, True)),  # In registers. Otherwise each pass reads the row again.
        )

    def default(self) -> Config:
        return self._default

    @functools.cached_property
    def _default(self) -> Config:
        classic = {"block_rows": 2, "load_bytes": 16, "keep": True}
        return self.best_guess([self.adapt({**classic, "row_warps": 2**power}) for power in range(5)], ("block_rows",))

    def repair(self, config: Config) -> Config:
        width, warps, rows = _Row(self.workload, config).width, int(config["row_warps"]), int(config["block_rows"])
        while warps > 1 and warps // 2 * WARP * width >= self.workload.columns:
            warps //= 2
        while rows > 1 and (rows * warps * WARP > _MAX_THREADS or rows // 2 >= self.workload.rows):
            rows //= 2
        load_bytes = max(4, width * self.workload.arguments[0].item_bytes)
        fixed = {**config, "row_warps": warps, "block_rows": rows, "load_bytes": load_bytes}
        return {**fixed, "keep": bool(config["keep"]) and _Row(self.workload, fixed).passes * width <= _MAX_KEPT}

    def estimate(self, config: Config) -> float:
        """Rough cycles: launching, moving the bytes, and waiting for each thread's accesses and barriers."""
        row, rows = _Row(self.workload, config), int(config["block_rows"])
        blocks = ceil_div(self.workload.rows, rows)
        resident = min(self.limits.blocks_per_sm, self.limits.threads_per_sm // (rows * row.threads))
        size_bytes = sum(one.size_bytes for one in self.workload.arguments)
        moving = size_bytes / (STREAMED_BYTES_A_CYCLE * min(self.sms, blocks))
        waiting = (1 if config["keep"] else 3) * (500 + 60 * row.passes) + 8 * row.passes * row.width
        waiting = ceil_div(blocks, self.sms * resident) * (waiting + 100 * (row.threads > WARP))
        return LAUNCH_CYCLES / (LAUNCH_CYCLES + math.hypot(moving, waiting))

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        workload, passes = self.workload, _Row(self.workload, config).passes
        return {
            **knob_features(config),
            **self.common_features(config, rows=workload.rows, columns=workload.columns, passes=passes),
            "arguments": len(workload.arguments),
            "sm": self.sm,
            "sms": self.sms,
        }

    def describe(self, config: Config) -> list[str]:
        kept = "stays in registers" if config["keep"] else "is read in each pass"
        return [
            f"{int(config['row_warps']) * WARP} threads share each row, and a block takes {config['block_rows']}.",
            f"Loads move {config['load_bytes']} bytes, and a row {kept}.",
        ]

    def render(self, config: Config) -> Source:
        workload, row, rows = self.workload, _Row(self.workload, config), int(config["block_rows"])
        symbol, threads = symbol_of(workload), rows * row.threads
        shared_bytes = 2 * 4 * threads // WARP if row.threads > WARP else 0
        launch = Launch(f"{symbol}_rows", (ceil_div(workload.rows, rows), 1, 1), (threads, 1, 1), shared_bytes)
        body = [
            "extern __shared__ float shared[];",
            f"const int thread = threadIdx.x % {row.threads};",
            f"const Index own = (Index)blockIdx.x * {rows} + threadIdx.x / {row.threads};",
            f"const Index row = {minimum(Variable('own'), workload.num_rows - 1)};",
            f"float *partials = shared + threadIdx.x / {row.threads} * {2 * row.threads // WARP};",
            *(row.normalise(workload) if isinstance(workload, Norm) else row.softmax()),
        ]
        alignments = tuple(row.width * one.item_bytes for one in workload.arguments)
        entrypoint = Entrypoint(symbol, 0, (f"sm_{self.sm}",), (launch,), alignments)
        variant = variant_of(workload, [launch], [ceil_div(workload.num_rows, rows)], {ROWS: (rows,)})
        kernels = kernel(launch, kernel_parameters(workload), body)
        return assemble(workload, config, entrypoint, row.reductions(), kernels, variant)


class _Row:
    """The passes over one row. In each, a thread sees its own values in turn, as `value`."""

    def __init__(self, workload: RowOperator, config: Config) -> None:
        self._workload, self._keeps, self.threads = workload, bool(config["keep"]), int(config["row_warps"]) * WARP
        self._tensors = _tensors(workload)
        self.width = min(one.widest_access("column", int(config["load_bytes"])) for one in self._tensors.values())
        self.passes = ceil_div(workload.columns, self.threads * self.width)

    def reductions(self) -> Lines:
        lines, joins = [], {"reduce_sum": "x + {}"}
        if not isinstance(self._workload, Norm):
            joins["reduce_max"] = "fmaxf(x, {})"
        for name, join in joins.items():
            body = unrolled("step", 5, [f"x = {join.format('__shfl_xor_sync(0xffffffff, x, 1 << step)')};"])
            if self.threads > WARP:
                body += [f"if (thread % {WARP} == 0) partials[thread / {WARP}] = x;", "__syncthreads();"]
                body += ["x = partials[0];"]
                body += unrolled("warp", self.threads // WARP - 1, [f"x = {join.format('partials[warp + 1]')};"])
            signature = f"float {name}(float x, float *partials, int thread)"
            lines += device("Reduces over a row's threads, and gives each the result.", signature, [*body, "return x;"])
        return lines

    def softmax(self) -> Lines:
        power = "value" if self._keeps else "__expf(value - row_max)"
        return [
            f"float row_max = {NEGATIVE_INFINITY}, sum = 0.0f;",
            *self._first(["row_max = fmaxf(row_max, value);"]),
            "row_max = reduce_max(row_max, partials, thread);",
            *self._again(["value = __expf(value - row_max);", "sum += value;"]),
            f"const float inverse = __fdividef(1.0f, reduce_sum(sum, partials + {self.threads // WARP}, thread));",
            *self._last(f"{power} * inverse"),
        ]

    def normalise(self, norm: Norm) -> Lines:
        vectors = [self._tensors[name] for name in operands_of(norm.affine)]
        variance = f"reduce_sum(squares, partials + {self.threads // WARP}, thread) * {float_literal(1 / norm.columns)}"
        value, lines = "(value - mean)" if norm.centred else "value", ["float squares = 0.0f;"]
        if norm.centred:
            lines += ["float sum = 0.0f;", *self._first(["sum += value;"])]
            lines.append(f"const float mean = reduce_sum(sum, partials, thread) / {norm.columns}.0f;")
        return [
            *lines,
            *(self._again if norm.centred else self._first)([f"squares += {value} * {value};"]),
            f"const float scale = rsqrtf({variance} + {float_literal(norm.eps)});",
            *self._last(printer(norm.affine, f"{value} * scale", {one.name: element(one) for one in vectors}), vectors),
        ]

    def _first(self, steps: Lines) -> Lines:
        kept = [f"float kept[{self.passes}][{self.width}];"] if self._keeps else []
        loads, start = self._values(reads=True)
        return [*kept, *self._each([*loads, *unrolled("v", self.width, [*start, *steps])])]

    def _again(self, steps: Lines) -> Lines:
        loads, start = self._values(reads=not self._keeps)
        return self._each([*loads, *unrolled("v", self.width, [*start, *steps])])

    def _last(self, result: str, vectors: Sequence[Accessor] = ()) -> Lines:
        loads, start = self._values(reads=not self._keeps)
        body = [*(line for one in vectors for line in read(one, self.width, _PLACE)), *loads]
        body += write(self._tensors["out"], self.width, _PLACE, start, result)
        return [f"if (own >= {self._workload.num_rows}) return;", *self._each(body)]

    def _values(self, reads: bool) -> tuple[Lines, Lines]:
        """What loads a thread's next vector, and what declares each `value` of it."""
        x, declare = self._tensors["x"], "float &value = kept[pass][v];" if self._keeps else "float value;"
        return (read(x, self.width, _PLACE), [declare, f"value = {bare(element(x))};"]) if reads else ([], [declare])

    def _each(self, body: Lines) -> Lines:
        span = self.threads * self.width
        body = guarded(less(Variable("at", high=self.passes * span - 1), self._workload.columns), body)
        body = [f"const Index at = (Index)pass * {span} + thread * {self.width};", *body]
        loop = block(f"for (int pass = 0; pass < {self.passes}; pass++)", body)
        return [f"#pragma unroll {self.passes if self._keeps else 4}", *loop]
