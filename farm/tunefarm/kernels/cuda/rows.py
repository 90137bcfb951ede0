"""The CUDA template for softmax and layernorm. Some warps share a row, and keep it in registers if it fits."""

import functools
import math

from tunefarm.core.operators.rows.workload import LayerNorm, RowOperator
from tunefarm.core.schedule import Config, Entrypoint, Launch, Resources
from tunefarm.core.sizes import ceil_div
from tunefarm.core.target import Target
from tunefarm.kernels.cuda.entry import argument_pointers, assemble, checked_limits, kernel, symbol_of
from tunefarm.kernels.cuda.plan import WARP
from tunefarm.kernels.cuda.text import NEGATIVE_INFINITY, device, narrowed, unrolled, vector_at, widened
from tunefarm.kernels.space import Knob, Source, Space, knob_features
from tunefarm.kernels.text import C_TYPES, Lines, block

_MAX_THREADS = 512
_MAX_KEPT = 64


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
        moving = sum(one.size_bytes for one in self.workload.arguments) / (7 * min(self.sms, blocks))
        waiting = (1 if config["keep"] else 3) * (500 + 60 * row.passes) + 8 * row.passes * row.width
        waiting = ceil_div(blocks, self.sms * resident) * (waiting + 100 * (row.threads > WARP))
        return 3000 / (3000 + math.hypot(moving, waiting))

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
        shared_bytes = 2 * 4 * threads // WARP * (row.threads > WARP)
        launch = Launch(f"{symbol}_rows", (ceil_div(workload.rows, rows), 1, 1), (threads, 1, 1), shared_bytes)
        body = [
            "extern __shared__ float shared[];",
            f"const int thread = threadIdx.x % {row.threads};",
            f"const Index own = (Index)blockIdx.x * {rows} + threadIdx.x / {row.threads};",
            f"const Index row = min(own, (Index){workload.rows - 1}) * {workload.columns};",
            f"float *partials = shared + threadIdx.x / {row.threads} * {2 * row.threads // WARP};",
            *(row.layernorm(workload.eps, workload.residual) if isinstance(workload, LayerNorm) else row.softmax()),
        ]
        alignments = tuple(row.width * one.item_bytes for one in workload.arguments)
        entrypoint = Entrypoint(symbol, 0, (f"sm_{self.sm}",), (launch,), alignments)
        return assemble(workload, config, entrypoint, row.joiners(), kernel(launch, argument_pointers(workload), body))


class _Row:
    """The passes over one row. In each, a thread sees its own values in turn, as `value`."""

    def __init__(self, workload: RowOperator, config: Config) -> None:
        self._workload, self._keeps, self.threads = workload, bool(config["keep"]), int(config["row_warps"]) * WARP
        self.width = math.gcd(int(config["load_bytes"]) // workload.arguments[0].item_bytes, workload.columns)
        self.passes = ceil_div(workload.columns, self.threads * self.width)

    def joiners(self) -> Lines:
        lines = []
        for name, join in (("largest", "fmaxf(x, {})"), ("total", "x + {}")):
            body = unrolled("step", 5, [f"x = {join.format('__shfl_xor_sync(0xffffffff, x, 1 << step)')};"])
            if self.threads > WARP:
                body += [f"if (thread % {WARP} == 0) partials[thread / {WARP}] = x;", "__syncthreads();"]
                body += ["x = partials[0];"]
                body += unrolled("warp", self.threads // WARP - 1, [f"x = {join.format('partials[warp + 1]')};"])
            signature = f"float {name}(float x, float *partials, int thread)"
            lines += device("Over a row's threads, each of which gets it.", signature, [*body, "return x;"])
        return lines

    def softmax(self) -> Lines:
        power = "value" if self._keeps else "__expf(value - top)"
        return [
            f"float top = {NEGATIVE_INFINITY}, sum = 0.0f;",
            *self._first(["x"], "top = fmaxf(top, value);"),
            "top = largest(top, partials, thread);",
            *self._again(["x"], ["value = __expf(value - top);", "sum += value;"]),
            f"const float share = __fdividef(1.0f, total(sum, partials + {self.threads // WARP}, thread));",
            *self._last(["x"], [], f"{power} * share"),
        ]

    def layernorm(self, eps: float, residual: bool) -> Lines:
        matrices, columns, dtype = ["x", *["residual"] * residual], self._workload.columns, self._workload.dtype
        weight, bias = (widened(dtype, f"{name}s.item[v]") for name in ("weight", "bias"))
        variance = f"total(squares, partials + {self.threads // WARP}, thread) * {1 / columns:#.9g}f"
        return [
            "float sum = 0.0f, squares = 0.0f;",
            *self._first(matrices, "sum += value;"),
            f"const float mean = total(sum, partials, thread) / {columns}.0f;",
            *self._again(matrices, ["squares += (value - mean) * (value - mean);"]),
            f"const float scale = rsqrtf({variance} + {eps:#.9g}f);",
            *self._last(matrices, ["weight", "bias"], f"(value - mean) * scale * {weight} + {bias}"),
        ]

    def _first(self, matrices: list[str], step: str) -> Lines:
        kept = [f"float kept[{self.passes}][{self.width}];"] * self._keeps
        return [*kept, *self._each(self._values(matrices, [step], reads=True))]

    def _again(self, matrices: list[str], steps: Lines) -> Lines:
        return self._each(self._values(matrices, steps, reads=not self._keeps))

    def _last(self, matrices: list[str], vectors: list[str], result: str) -> Lines:
        item, steps = C_TYPES[self._workload.dtype], [f"result.item[v] = {narrowed(self._workload.dtype, result)};"]
        body = [*(self._read(name, "at") for name in vectors), f"Vector<{item}, {self.width}> result;"]
        body += self._values(matrices, steps, reads=not self._keeps)
        body.append(f"{vector_at(item, self.width, 'out + row + at', writable=True)} = result;")
        return [f"if (own >= {self._workload.rows}) return;", *self._each(body)]

    def _read(self, name: str, offset: str) -> str:
        item = C_TYPES[self._workload.dtype]
        return f"const Vector<{item}, {self.width}> {name}s = {vector_at(item, self.width, f'{name} + {offset}')};"

    def _values(self, matrices: list[str], steps: Lines, reads: bool) -> Lines:
        start = ["float &value = kept[pass][v];" if self._keeps else "float value;"]
        if not reads:
            return unrolled("v", self.width, [*start, *steps])
        value = " + ".join(widened(self._workload.dtype, f"{name}s.item[v]") for name in matrices)
        loads = [self._read(name, "row + at") for name in matrices]
        return [*loads, *unrolled("v", self.width, [*start, f"value = {value};", *steps])]

    def _each(self, body: Lines) -> Lines:
        columns, span = self._workload.columns, self.threads * self.width
        body = block(f"if (at < {columns})", body) if columns % span else body
        body = [f"const Index at = (Index)pass * {span} + thread * {self.width};", *body]
        loop = block(f"for (int pass = 0; pass < {self.passes}; pass++)", body)
        return [f"#pragma unroll {self.passes if self._keeps else 4}", *loop]
