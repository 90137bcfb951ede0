"""The CPU template for rotary embeddings. A row's angles stay in registers while its heads pass."""

import math

from tunefarm.core.index import Variable
from tunefarm.core.operators.rotary.workload import Rotary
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
from tunefarm.kernels.cpu.vectors import Piece, Vectors, pieces
from tunefarm.kernels.space import Knob, Source, Space, knob_features
from tunefarm.kernels.text import Lines, block
from tunefarm.kernels.view import rotary_tensors


class CpuRotary(Space):
    template = "cpu.rotary"
    version = 1

    def __init__(self, workload: Rotary, target: Target) -> None:
        self.workload, self.isa = workload, isa_of(target)
        self.knobs = (Knob("parallel", (False, True) if min(workload.threads, workload.rows) > 1 else (False,)),)

    def default(self) -> Config:
        return self.best_guess([self.adapt({})], ("parallel",))

    def repair(self, config: Config) -> Config:
        return config

    def _threads(self, config: Config) -> int:
        return min(self.workload.threads, self.workload.rows) if config["parallel"] else 1

    def estimate(self, config: Config) -> float:
        cycles, threads = 4 * math.prod(self.workload.extents) / self.isa.lanes, self._threads(config)
        return cycles / (cycles / threads + THREAD_START_CYCLES * (threads > 1))

    def features(self, config: Config, resources: Resources | None = None) -> dict[str, float]:
        return knob_features(config) | self.common_features(config, elements=math.prod(self.workload.extents))

    def describe(self, config: Config) -> list[str]:
        shared = [f"{threads} threads share the rows."] if (threads := self._threads(config)) > 1 else []
        return ["A row's angles stay in registers while its heads are turned.", *shared]

    def render(self, config: Config) -> Source:
        workload, vectors, threads = self.workload, Vectors(self.isa), self._threads(config)
        row = [line for piece in pieces(self.isa, workload.columns // 2) for line in self._rotate(vectors, piece)]
        body = [*argument_pointers(workload), *block("for (long row = first; row < last; row++)", row)]
        lines = [*cpu_heading(workload, self.isa, threads, config), *vectors.definitions()]
        lines += [*run_tasks(workload, body), *render_entry(workload, workload.num_rows, threads, 0)]
        return cpu_source(workload, self.isa, lines, threads, 0, {})

    def _rotate(self, vectors: Vectors, piece: Piece) -> Lines:
        """One vector of each half of every head."""
        cursors = {name: Cursor.at_origin(vectors, one) for name, one in rotary_tensors(self.workload).items()}
        places = [{"row": Variable("row"), "head": Variable("head"), "half": half} for half in (0, 1)]

        def load(name: str) -> Lines:
            values = (cursors[name].load("column", piece, place) for place in places)
            return [f"const {vectors.type(piece.lanes)} {name}{half} = {one};" for half, one in enumerate(values)]

        results = zip(places, ("x0 * cos0 - x1 * sin0", "x1 * cos1 + x0 * sin1"), strict=True)
        head = [*load("x"), *(cursors["out"].store("column", piece, place, value) for place, value in results)]
        each_head = block(f"for (long head = 0; head < {self.workload.heads}; head++)", head)
        return block("", [*load("cos"), *load("sin"), *each_head])
