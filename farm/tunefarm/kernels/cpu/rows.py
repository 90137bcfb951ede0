"""The CPU template for softmax and the normalisations. A row is read once, and its later passes find it in L1."""

import math
from collections.abc import Callable

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.elementwise import operands_of
from tunefarm.core.index import Index, Variable, round_up
from tunefarm.core.operators.rows.workload import Norm, RowOperator
from tunefarm.core.schedule import Config, Resources
from tunefarm.core.target import Target
from tunefarm.kernels.cpu.cursor import Cursor
from tunefarm.kernels.cpu.entry import (
    THREAD_START_CYCLES,
    argument_pointers,
    cpu_heading,
    cpu_source,
    render_entry,
    run_tasks,
)
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.cpu.vector_math import (
    NEGATIVE_INFINITY,
    exp_negative,
    lane_numbers,
    larger,
    select,
    square_root,
    vector_printer,
)
from tunefarm.kernels.cpu.vectors import Piece, Vectors
from tunefarm.kernels.space import Knob, Source, Space, knob_features
from tunefarm.kernels.text import Lines, block, float_literal
from tunefarm.kernels.view import row_tensors

_ROW, _KEPT = Variable("row"), Variable("kept")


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
        return ideal / (cycles / threads + THREAD_START_CYCLES * (threads > 1))

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        workload = self.workload
        return {
            **knob_features(config),
            **self.common_features(config, rows=workload.rows, columns=workload.columns),
            "arguments": len(workload.arguments),
            "half": workload.dtype.bits == 16,
        }

    def describe(self, config: Config) -> list[str]:
        ahead, threads = ", and prefetches the next" if config["prefetch"] else "", self._threads(config)
        return [
            f"It takes a row {config['unroll']} × {config['lanes']} values at a time{ahead}.",
            *([f"{threads} threads share the rows."] if threads > 1 else []),
        ]

    def render(self, config: Config) -> Source:
        workload, vectors, threads = self.workload, Vectors(self.isa), self._threads(config)
        row, scratch_bytes = _Row(workload, vectors, config), round_up(4 * workload.columns, 64)
        passes = row.normalise(workload) if isinstance(workload, Norm) else row.softmax()
        body = [*argument_pointers(workload), "float *const kept = (float *)scratch;"]
        body += block("for (long row = first; row < last; row++)", passes)
        lines = [*cpu_heading(workload, self.isa, threads, config), *vectors.definitions()]
        lines += [*run_tasks(workload, body), *render_entry(workload, workload.num_rows, threads, scratch_bytes)]
        return cpu_source(workload, self.isa, lines, threads, scratch_bytes, {})

    def _threads(self, config: Config) -> int:
        return min(self.workload.threads, self.workload.rows) if config["parallel"] else 1


class _Row:
    """The passes over one row. Each is given a vector's place, its piece, and the name of its own sum."""

    def __init__(self, workload: RowOperator, vectors: Vectors, config: Config) -> None:
        self._workload, self._vectors, self._prefetches = workload, vectors, bool(config["prefetch"])
        self._lanes, self._unroll = int(config["lanes"]), int(config["unroll"])
        self._vector, self._whole = vectors.type(self._lanes), Piece(0, self._lanes, self._lanes)
        self._cursors = {name: Cursor.at_origin(vectors, one) for name, one in row_tensors(workload).items()}

    def softmax(self) -> Lines:
        maximum, exp = larger(self._vectors, self._lanes), exp_negative(self._vectors, self._lanes)

        def find_max(at: Index, piece: Piece, own: str) -> Lines:
            value = self._padded(self._load("x", at, piece), piece, NEGATIVE_INFINITY)
            return [f"v = {value};", self._keep(at), f"{own} = {maximum}({own}, v);"]

        def exponentiate(at: Index, piece: Piece, own: str) -> Lines:
            return [*self._prefetch(at), f"v = {exp}({self._kept(at)} - row_max);", self._keep(at), f"{own} += v;"]

        return [
            f"{self._vector} v;",
            *self._pass(find_max, "max", NEGATIVE_INFINITY),
            *(f"max0 = {maximum}(max0, max{step});" for step in range(1, self._unroll)),
            "float row_max = max0[0];",
            f"for (int lane = 1; lane < {self._lanes}; lane++) row_max = max0[lane] > row_max ? max0[lane] : row_max;",
            *self._pass(exponentiate, "sums"),
            f"const float inverse = 1.0f / {self._total('sums')};",
            *self._pass(lambda at, piece, _: [self._store(at, piece, f"{self._kept(at)} * inverse")]),
        ]

    def normalise(self, norm: Norm) -> Lines:
        def add_up(at: Index, piece: Piece, own: str) -> Lines:
            return [f"v = {self._load('x', at, piece)};", self._keep(at), f"{own} += v;"]

        def square_centred(at: Index, piece: Piece, own: str) -> Lines:
            centred = self._padded(f"{self._kept(at)} - mean", piece, "0.0f")
            return [*self._prefetch(at), f"v = {centred};", f"{own} += v * v;"]

        def square(at: Index, piece: Piece, own: str) -> Lines:
            return [*self._prefetch(at), f"v = {self._load('x', at, piece)};", self._keep(at), f"{own} += v * v;"]

        def finish(at: Index, piece: Piece, _: str) -> Lines:
            operands = {name: self._load(name, at, piece) for name in operands_of(norm.affine)}
            value = f"({self._kept(at)} - mean) * scale" if norm.centred else f"{self._kept(at)} * scale"
            return [self._store(at, piece, vector_printer(self._vectors, self._lanes)(norm.affine, value, operands))]

        lines = [f"{self._vector} v;"]
        if norm.centred:
            lines += [*self._pass(add_up, "sums"), f"const float mean = {self._total('sums')} / {norm.columns}.0f;"]
        return [
            *lines,
            *self._pass(square_centred if norm.centred else square, "squares"),
            f"const float variance = {self._total('squares')} * {float_literal(1 / norm.columns)};",
            f"const float scale = 1.0f / {square_root(self._vectors)}(variance + {float_literal(norm.eps)});",
            *self._pass(finish),
        ]

    def _pass(self, step: Callable[[Index, Piece, str], Lines], sums: str = "", start: str = "0.0f") -> Lines:
        lanes, span, columns = self._lanes, self._lanes * self._unroll, self._workload.columns
        starts = ", ".join(f"{sums}{own} = {self._vectors.splat(lanes, start)}" for own in range(self._unroll))
        lines, stop = [f"{self._vector} {starts};"] if sums else [], columns - columns % span
        if stop:
            steps = (step(Variable("i") + own * lanes, self._whole, f"{sums}{own}") for own in range(self._unroll))
            lines += block(f"for (long i = 0; i < {stop}; i += {span})", [line for one in steps for line in one])
        for own, at in enumerate(range(stop, columns, lanes)):
            lines += step(at, Piece(0, lanes, min(lanes, columns - at)), f"{sums}{own}")
        return lines

    def _total(self, sums: str) -> str:
        return self._vectors.total(self._lanes, " + ".join(f"{sums}{own}" for own in range(self._unroll)))

    def _padded(self, value: str, piece: Piece, filling: str) -> str:
        vectors, lanes = self._vectors, self._lanes
        if piece.count == lanes:
            return value
        inside = f"{lane_numbers(vectors, lanes)} < {piece.count}"
        return f"{select(vectors, lanes)}({inside}, {value}, {vectors.splat(lanes, filling)})"

    def _prefetch(self, at: Index) -> Lines:
        names = ["x", *operands_of(self._workload.prologue)] if self._prefetches else []
        ahead = {"row": _ROW + 1, "column": at}
        return [f"__builtin_prefetch({self._cursors[name].address(ahead)});" for name in names]

    def _load(self, name: str, at: Index, piece: Piece) -> str:
        return self._cursors[name].load("column", piece, {"row": _ROW, "column": at})

    def _store(self, at: Index, piece: Piece, value: str) -> str:
        return self._cursors["out"].store("column", piece, {"row": _ROW, "column": at}, value)

    def _kept(self, at: Index) -> str:
        return self._vectors.load(FLOAT32, _KEPT + at, self._whole)

    def _keep(self, at: Index) -> str:
        return self._vectors.store(FLOAT32, _KEPT + at, self._whole, "v")
