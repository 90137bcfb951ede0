"""The micro-kernel for few rows, which reads a narrow weight as it lies and decodes it in registers."""

from tunefarm.core.index import Variable
from tunefarm.kernels.cpu.caches import LINE_BYTES
from tunefarm.kernels.cpu.contraction.narrow_packing import panel_at
from tunefarm.kernels.cpu.contraction.narrow_weights import NarrowWeights
from tunefarm.kernels.cpu.contraction.task import M0, field
from tunefarm.kernels.cpu.contraction.tile import M, N, Tile
from tunefarm.kernels.text import Lines, block, float_literal

_RIGHT = Variable("right")
_CHAINS = 6
"""A tile with half as many sums keeps two of each, to hide an FMA's latency."""
_PREFETCH_BYTES = {"near": 512, "far": 2048}


class DecodingTile(Tile):
    @property
    def _weights(self) -> NarrowWeights:
        assert self.plan.weights
        return self.plan.weights

    def _declare_right(self) -> str:
        return f"const unsigned char *right = {panel_at(self._weights, N)};"

    def _outer_products(self) -> Lines:
        """Sums are whole vectors until the end, where a last piece that is narrower takes its share."""
        weights, vector = self._weights, self.vectors.type(self._weights.lanes)
        cells = [(i, j) for i in range(self.rows) for j in range(len(self.pieces))]
        lines = [f"{vector} {', '.join(f'total{i}_{j} = {{0}}' for i, j in cells)};"]
        if weights.integers:
            lines += self._integer_runs(cells)
        else:
            lines += self._sums_over("depth", cells, "{{0}}")
            lines += [f"total{i}_{j} = {self._joined(i, j)};" for i, j in cells]
        for i, j in cells:
            own, total = self.pieces[j].lanes, f"total{i}_{j}"
            value = total if own == weights.lanes else f"{{{', '.join(f'{total}[{lane}]' for lane in range(own))}}}"
            lines.append(f"{self.vectors.type(own)} c{i}_{j} = {value};")
        return lines

    def _integer_runs(self, cells: list[tuple[int, int]]) -> Lines:
        weights, vectors, stride = self._weights, self.vectors, self.plan.run_sums_stride
        run = self._sums_over(str(weights.run), cells, vectors.splat(weights.lanes, f"run_sums[{{}} * {stride} + 1]"))
        for j in range(len(self.pieces)):
            start, vector = _RIGHT + (j * weights.panel_bytes - weights.values_bytes), vectors.type(weights.lanes)
            run += [
                f"const {vector} scale{j} = {weights.scales(vectors, start)} * {float_literal(1 / weights.slope)};",
                f"const {vector} zero{j} = {weights.zeros(vectors, start)};",
                *(
                    f"total{i}_{j} += ({self._joined(i, j)} - zero{j} * run_sums[{i * stride}]) * scale{j};"
                    for i in range(self.rows)
                ),
            ]
        advance = f"done += {weights.run}, right += {weights.run_bytes - weights.values_bytes}, run_sums += 2"
        return [
            f"const float *run_sums = {field('run_sums') + (M - M0) * stride};",
            *block(f"for (long done = 0; done < depth; {advance})", run),
        ]

    @property
    def _chains(self) -> int:
        return 2 if 2 * self.rows * len(self.pieces) <= _CHAINS else 1

    def _joined(self, i: int, j: int) -> str:
        return " + ".join(f"sum{i}_{j}_{chain}" for chain in range(self._chains))

    def _sums_over(self, count: str, cells: list[tuple[int, int]], start: str) -> Lines:
        """Sums `count` steps of products. `start` is a sum's first value, with a `{}` for its row."""
        weights, vector = self._weights, self.vectors.type(self._weights.lanes)
        lines = [
            f"{vector} sum{i}_{j}_{chain} = {'{0}' if chain else start.format(i)};"
            for i, j in cells
            for chain in range(self._chains)
        ]
        wanted = int(self.plan.config["unroll"]) if self.rows == 1 else self.unroll
        steps = min(16, max(self._chains, weights.steps, 2 * wanted) * (wanted if weights.steps > 2 else 1))
        moved_bytes = steps // weights.steps * weights.unit_bytes
        body = [*self._prefetch_panels(moved_bytes), *(line for step in range(steps) for line in self._step(step))]
        loop = f"for (long k = 0; k < {count}; k += {steps}, left += {steps}, right += {moved_bytes})"
        return [*lines, "#pragma GCC unroll 1", *block(loop, body)]

    def _step(self, step: int) -> Lines:
        weights, columns = self._weights, range(len(self.pieces))
        unit, vector = _RIGHT + step // weights.steps * weights.unit_bytes, self.vectors.type(weights.lanes)
        values = (weights.vector(self.vectors, unit + j * weights.panel_bytes, step % weights.steps) for j in columns)
        lines = [f"const {vector} r{step}_{j} = {value};" for j, value in enumerate(values)]
        for i in range(self.rows):
            left = self.left.scalar({"row": i, "depth": step})
            lines.append(" ".join(f"sum{i}_{j}_{step % self._chains} += {left} * r{step}_{j};" for j in columns))
        return lines

    def _prefetch_panels(self, moved_bytes: int) -> Lines:
        """Prefetches further down each panel, or in the next tile's panels."""
        choice, panel_bytes = str(self.plan.config["prefetch_right"]), self._weights.panel_bytes
        if choice == "none":
            return []
        ahead = _PREFETCH_BYTES.get(choice, self.plan.tile_vectors * panel_bytes)
        return [
            f"__builtin_prefetch({_RIGHT + (j * panel_bytes + ahead + at)}, 0, {2 if choice == 'across' else 3});"
            for j in range(len(self.pieces))
            for at in range(0, moved_bytes, LINE_BYTES)
        ]
