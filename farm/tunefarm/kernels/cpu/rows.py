"""The CPU template for softmax and layernorm. A row is read once, and its later passes find it in L1."""

import math
from collections.abc import Callable

from tunefarm.core.operators.rows.workload import LayerNorm, RowOperator
from tunefarm.core.schedule import Config, Entrypoint, Resources
from tunefarm.core.sizes import round_up
from tunefarm.core.target import Target
from tunefarm.kernels.cpu.activations import exp_negative, lane_numbers, larger, select, square_root
from tunefarm.kernels.cpu.entry import RUN_TASKS, argument_pointers, cpu_heading, render_entry, symbol_of
from tunefarm.kernels.cpu.estimate import THREAD_START
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.cpu.vectors import Piece, Vectors
from tunefarm.kernels.space import Knob, Source, Space, knob_features
from tunefarm.kernels.text import Lines, block, function, plus

_NEGATIVE_INFINITY = "-__builtin_inff()"


class CpuRows(Space):
    template = "cpu.rows"
    version = 1

    def __init__(self, workload: RowOperator, target: Target) -> None:
        self.workload, self.isa = workload, isa_of(target)
        widest = self.isa.narrowest(workload.columns)
        self.knobs = (
            Knob("lanes", tuple(lanes for lanes in (4, 8, 16) if widest // 2 <= lanes <= widest)),
            Knob("unroll", (1, 2, 4, 8)),  # Each vector of a step has a sum of its own.
            Knob("prefetch", (False, True)),  # Of the next row, during this row's second pass.
            Knob("parallel", (False, True) if min(workload.threads, workload.rows) > 1 else (False,)),
        )

    def default(self) -> Config:
        return self.best_guess([self.adapt({"lanes": 16, "unroll": 4, "prefetch": True})], ("parallel",))

    def repair(self, config: Config) -> Config:
        unroll = int(config["unroll"])
        while unroll > 1 and unroll * int(config["lanes"]) > self.workload.columns:
            unroll //= 2
        return {**config, "unroll": unroll}

    def estimate(self, config: Config) -> float:
        vectors = self.workload.rows * math.ceil(self.workload.columns / int(config["lanes"]))
        cycles = vectors * (6 + 4 / int(config["unroll"])) + 60 * self.workload.rows
        threads = self._threads(config)
        ideal = 6 * self.workload.rows * self.workload.columns / self.isa.lanes
        return ideal / (cycles / threads + THREAD_START * (threads > 1))

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        workload = self.workload
        return {
            **knob_features(config),
            **self.common_features(config, rows=workload.rows, columns=workload.columns),
            "arguments": len(workload.arguments),
            "half": workload.dtype == "float16",
        }

    def describe(self, config: Config) -> list[str]:
        ahead, threads = ", and prefetches the next" * bool(config["prefetch"]), self._threads(config)
        return [
            f"It takes a row {config['unroll']} × {config['lanes']} values at a time{ahead}.",
            *[f"{threads} threads share the rows."] * (threads > 1),
        ]

    def render(self, config: Config) -> Source:
        workload, vectors, threads = self.workload, Vectors(self.isa), self._threads(config)
        row, workspace_bytes = _Row(workload, vectors, config), threads * round_up(4 * workload.columns, 64)
        passes = row.layernorm(workload.eps, workload.residual) if isinstance(workload, LayerNorm) else row.softmax()
        each = [f"const long row = index * {workload.columns};", *passes]
        body = [*argument_pointers(workload), "float *const kept = (float *)scratch;"]
        body += block("for (long index = first; index < last; index++)", each)
        lines = [*cpu_heading(workload, self.isa, threads, config), *vectors.definitions()]
        lines += [*function("", RUN_TASKS, body), *render_entry(workload, workload.rows, threads, workspace_bytes)]
        return Source("\n".join(lines), Entrypoint(symbol_of(workload), workspace_bytes, self.isa.requires), threads)

    def _threads(self, config: Config) -> int:
        return min(self.workload.threads, self.workload.rows) if config["parallel"] else 1


class _Row:
    """The passes over one row. Each is given a vector's place, its piece, and the name of its own sum."""

    def __init__(self, workload: RowOperator, vectors: Vectors, config: Config) -> None:
        self._workload, self._vectors, self._prefetches = workload, vectors, bool(config["prefetch"])
        self._lanes, self._unroll = int(config["lanes"]), int(config["unroll"])
        self._vector, self._whole = vectors.type(self._lanes), Piece(0, self._lanes, self._lanes)

    def softmax(self) -> Lines:
        maximum, exp = larger(self._vectors, self._lanes), exp_negative(self._vectors, self._lanes)

        def first(at: str, piece: Piece, own: str) -> Lines:
            value = self._padded(self._load("x + row", at, piece), piece, _NEGATIVE_INFINITY)
            return [f"v = {value};", self._keep(at), f"{own} = {maximum}({own}, v);"]

        def second(at: str, piece: Piece, own: str) -> Lines:
            return [*self._prefetch(at, "x"), f"v = {exp}({self._kept(at)} - top);", self._keep(at), f"{own} += v;"]

        return [
            f"{self._vector} v;",
            *self._pass(first, "tops", _NEGATIVE_INFINITY),
            *(f"tops0 = {maximum}(tops0, tops{step});" for step in range(1, self._unroll)),
            "float top = tops0[0];",
            f"for (int lane = 1; lane < {self._lanes}; lane++) top = tops0[lane] > top ? tops0[lane] : top;",
            *self._pass(second, "sums"),
            f"const float share = 1.0f / {self._total('sums')};",
            *self._pass(lambda at, piece, _: [self._store(at, piece, f"{self._kept(at)} * share")]),
        ]

    def layernorm(self, eps: float, residual: bool) -> Lines:
        matrices, share = ["x", *["residual"] * residual], f"{1 / self._workload.columns:#.9g}f"

        def first(at: str, piece: Piece, own: str) -> Lines:
            value = " + ".join(self._load(f"{name} + row", at, piece) for name in matrices)
            return [f"v = {value};", self._keep(at), f"{own} += v;"]

        def second(at: str, piece: Piece, own: str) -> Lines:
            centred = self._padded(f"{self._kept(at)} - mean", piece, "0.0f")
            return [*self._prefetch(at, *matrices), f"v = {centred};", f"{own} += v * v;"]

        def third(at: str, piece: Piece, _: str) -> Lines:
            weight, bias = (self._load(name, at, piece) for name in ("weight", "bias"))
            return [self._store(at, piece, f"({self._kept(at)} - mean) * scale * {weight} + {bias}")]

        return [
            f"{self._vector} v;",
            *self._pass(first, "sums"),
            f"const float mean = {self._total('sums')} / {self._workload.columns}.0f;",
            *self._pass(second, "squares"),
            f"const float variance = {self._total('squares')} * {share};",
            f"const float scale = 1.0f / {square_root(self._vectors)}(variance + {eps:#.9g}f);",
            *self._pass(third),
        ]

    def _pass(self, step: Callable[[str, Piece, str], Lines], sums: str = "", start: str = "0.0f") -> Lines:
        lanes, span, columns = self._lanes, self._lanes * self._unroll, self._workload.columns
        starts = ", ".join(f"{sums}{own} = {self._vectors.splat(lanes, start)}" for own in range(self._unroll))
        lines, stop = [f"{self._vector} {starts};"] if sums else [], columns - columns % span
        if stop:
            steps = (step(plus("i", own * lanes), self._whole, f"{sums}{own}") for own in range(self._unroll))
            lines += block(f"for (long i = 0; i < {stop}; i += {span})", [line for one in steps for line in one])
        for own, at in enumerate(range(stop, columns, lanes)):
            lines += step(str(at), Piece(0, lanes, min(lanes, columns - at)), f"{sums}{own}")
        return lines

    def _total(self, sums: str) -> str:
        return self._vectors.total(self._lanes, " + ".join(f"{sums}{own}" for own in range(self._unroll)))

    def _padded(self, value: str, piece: Piece, filling: str) -> str:
        vectors, lanes = self._vectors, self._lanes
        if piece.count == lanes:
            return value
        inside = f"{lane_numbers(vectors, lanes)} < {piece.count}"
        return f"{select(vectors, lanes)}({inside}, {value}, {vectors.splat(lanes, filling)})"

    def _prefetch(self, at: str, *names: str) -> Lines:
        ahead = f"row + {self._workload.columns} + {at}"
        return [f"__builtin_prefetch({name} + {ahead});" for name in names if self._prefetches]

    def _load(self, start: str, at: str, piece: Piece) -> str:
        return self._vectors.load(self._workload.dtype, plus(start, at), piece)

    def _store(self, at: str, piece: Piece, value: str) -> str:
        return self._vectors.store(self._workload.dtype, plus("out + row", at), piece, value)

    def _kept(self, at: str) -> str:
        return self._vectors.load("float32", plus("kept", at), self._whole)

    def _keep(self, at: str) -> str:
        return self._vectors.store("float32", plus("kept", at), self._whole, "v")
