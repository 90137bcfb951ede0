"""Attention's online softmax, on `scores` in the accumulators. Each step rescales the `sums` of earlier ones."""

import math

from tunefarm.core.dtypes import FLOAT16
from tunefarm.core.index import Index, Predicate, Variable, minimum
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cuda.access import load_into, widened
from tunefarm.kernels.cuda.attention.tiled_plan import AttentionPlan
from tunefarm.kernels.cuda.contraction.engines.base import LANE
from tunefarm.kernels.cuda.text import NEGATIVE_INFINITY, device, shuffle_xor, unrolled
from tunefarm.kernels.text import Lines, block, float_literal

EXP2 = device(
    "", "float exp2_fast(float x)", ["float y;", 'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));', "return y;"]
)
LOWEST = "-3.402823466e38f"
LOG2_E = math.log2(math.e)
_MAX_ROUNDED = 2.0**22
"""Below this, the rounding of a scaled row max changes a row's weights by a factor near 1, which cancels."""
MAX_GROWTH = 8.0
"""How far a score may exceed the row max in use. Its weight is then still far from float16's limit."""
_FOLDED_SCALES = 1e-6, 1e6
"""Between these, every score with its float16 mask lies above -1e30, and that times the scale is finite."""


class OnlineSoftmax:
    def __init__(self, plan: AttentionPlan) -> None:
        self._plan, self._workload, self._engine = plan, plan.workload, plan.scores.engine
        engine, scale = self._engine, plan.workload.scale
        lines = [engine.line(0, element) for element in range(engine.elements)]
        self._rows, self._run = len(set(lines)), next(e for e, line in enumerate(lines) if line != lines[0])
        self._row_shape = f"[{engine.row_pieces}][{self._rows}]"
        self._lane_bits = [bit for bit in (1, 2, 4, 8, 16) if engine.line(bit, 0) == lines[0]]
        self._i, self._j = Variable("i", high=engine.row_pieces - 1), Variable("j", high=engine.column_pieces - 1)
        small = plan.workload.dtype is plan.workload.mask_dtype is FLOAT16
        self._folded = small and _FOLDED_SCALES[0] < scale < _FOLDED_SCALES[1]
        """Whether the scale, log2(e) and the row max take one FFMA between them."""

    def start(self) -> Lines:
        firsts = {"row_max": LOWEST, "row_sum": "0.0f"}
        if self._folded:
            firsts |= {"row_max": "-1e30f", "scaled_max": LOWEST, "factor": "1.0f"}
        return [
            "/* The row max stays finite, so a query that has seen no key has weights of 0, and never NaN. */",
            f"float {', '.join(name + self._row_shape for name in firsts)};",
            *self._each_row([f"{name}[i][r] = {value};" for name, value in firsts.items()]),
        ]

    def fetch_mask(self) -> Lines:
        """Loads one step's mask. Past either edge it repeats values, which no output depends on."""
        if not (mask := self._plan.mask):
            return []
        width, e = self._plan.mask_width(mask), Variable("e")
        vector, key = (mask.dtype.c_type, width), Variable("key0") + self._engine.column(self._j, LANE, e)
        place = {"batch": Variable("head"), "row": Variable("query"), "column": Variable("key")}
        load = [
            f"const Index query = {minimum(self._query(e), self._workload.num_queries - 1)};",
            f"const Index key = edge ? {minimum(key, self._workload.num_keys - width)} : {key};",
            *load_into(f"masks[i][j][{e // width}]", vector, mask, place, Predicate()),
        ]
        engine = self._engine
        shape = f"[{engine.row_pieces}][{engine.column_pieces}][{engine.elements // width}]"
        return ["Vector<{}, {}> masks{};".format(*vector, shape), *self._each_score(load, width)]

    def step(self) -> Lines:
        """Turns the scores into weights."""
        mask, lines = self._plan.mask, []
        if not self._folded:
            lines += self._each_score([f"scores[i][j][e] *= {float_literal(self._workload.scale)};"])
        if mask:
            lines += self._add_mask(mask)
        lines += self._mask_keys()
        return [*lines, *self._find_maxima(), *self._rescale(), *self._each_row(self._exponentiate())]

    def finish(self) -> Lines:
        return self._each_row(
            [
                *(f"row_sum[i][r] += {shuffle_xor('row_sum[i][r]', bit)};" for bit in self._lane_bits),
                "const float inverse = row_sum[i][r] == 0.0f ? 0.0f : __fdividef(1.0f, row_sum[i][r]);",
                *self._scale_sums("inverse"),
            ]
        )

    def _exponent(self, score: str) -> str:
        """The log2 of a score's weight."""
        if self._folded:
            return f"fmaf({score}, factor[i][r], -scaled_max[i][r])"
        return f"({score} - row_max[i][r]) * {float_literal(LOG2_E)}"

    def _find_maxima(self) -> Lines:
        """Finds the row maxima of this lane's own scores."""
        row = [
            f"float &most = step_max[i][r] = {NEGATIVE_INFINITY};",
            *self._in_row(self._engine.column_pieces, "most = fmaxf(most, scores[i][j][e]);"),
            f"grown |= {self._exponent('most')} > {float_literal(MAX_GROWTH)};",
        ]
        return [f"float step_max{self._row_shape};", "bool grown = false;", *self._each_row(row)]

    def _rescale(self) -> Lines:
        """A row max that is a little out of date serves as well, so most steps leave the sums alone."""
        row = ["float most = step_max[i][r];"]
        row += [f"most = fmaxf(most, {shuffle_xor('most', bit)});" for bit in self._lane_bits]
        row.append("const float new_max = fmaxf(row_max[i][r], most);")
        if self._folded:
            factor = self._workload.scale * LOG2_E
            usual, exact = float_literal(factor), float_literal(2.0 ** math.ceil(math.log2(factor)))
            row += [
                "/* Where the rounding of the scaled max could overflow the weights, the factor is a power of 2,",
                " * which is exact. Scores so large have rounding errors above 1 anyway. */",
                f"factor[i][r] = fabsf(new_max) < {float_literal(_MAX_ROUNDED / factor)} ? {usual} : {exact};",
                "const float scaled = __fmul_rn(new_max, factor[i][r]);",
                "const float rescale = exp2_fast(scaled_max[i][r] - scaled);",
                "scaled_max[i][r] = scaled;",
            ]
        else:
            row.append(f"const float rescale = exp2_fast((row_max[i][r] - new_max) * {float_literal(LOG2_E)});")
        row += ["row_max[i][r] = new_max, row_sum[i][r] *= rescale;", *self._scale_sums("rescale")]
        return block("if (__any_sync(0xffffffff, grown))", self._each_row(row))

    def _exponentiate(self) -> Lines:
        exponent = self._exponent("scores[i][j][e]")
        return self._in_row(self._engine.column_pieces, f"row_sum[i][r] += scores[i][j][e] = exp2_fast({exponent});")

    def _add_mask(self, mask: Accessor) -> Lines:
        width, e = self._plan.mask_width(mask), Variable("e")
        value = widened(mask.dtype, f"masks[i][j][{e // width}].item[{e % width}]")
        unscaled = f" * {float_literal(1 / self._workload.scale)}" if self._folded else ""
        return self._each_score([f"scores[i][j][e] += {value}{unscaled};"])

    def _mask_keys(self) -> Lines:
        workload, e = self._workload, Variable("e")
        if not workload.is_causal and workload.num_keys % self._plan.keys == 0:
            return []
        last = last_key(workload, self._query(e))
        key = self._engine.column(self._j, LANE, e)
        hide = f"if ({key} > {last - Variable('key0')}) scores[i][j][e] = {NEGATIVE_INFINITY};"
        return block("if (edge)", self._each_score([hide]))

    def _scale_sums(self, factor: str) -> Lines:
        each = self._in_row(self._plan.values.engine.column_pieces, f"sums[c][i][j][e] *= {factor};")
        return unrolled("c", self._plan.chunks, each)

    def _query(self, element: Index) -> Index:
        return Variable("m0") + Variable("row") + self._engine.row(self._i, self._engine.line(LANE, element))

    def _each_score(self, body: Lines, step: int = 1) -> Lines:
        engine = self._engine
        return unrolled(
            "i", engine.row_pieces, unrolled("j", engine.column_pieces, unrolled("e", engine.elements, body, step))
        )

    def _each_row(self, body: Lines) -> Lines:
        return unrolled("i", self._engine.row_pieces, unrolled("r", self._rows, body))

    def _in_row(self, pieces: int, statement: str) -> Lines:
        """Repeats the statement for this lane's elements of row `r`."""
        count, run = self._engine.elements // self._rows, self._run
        own = Variable("own", high=count - 1)
        element = (own // run * self._rows + Variable("r")) * run + own % run
        return unrolled("j", pieces, unrolled("own", count, [f"const int e = {element};", statement]))


def last_key(workload: Attention, query: Index) -> Index:
    """The last key that a query sees, which is negative if it sees none."""
    last = workload.num_keys - 1
    return minimum(query + workload.diagonal, last) if workload.is_causal else last
