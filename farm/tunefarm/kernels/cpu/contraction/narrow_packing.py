"""Packs a narrow weight once, and prepares each block of a call: it decodes the weight, or sums the left operand."""

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.index import Index, Variable, less
from tunefarm.core.operators.contraction.quantization import GROUP_MULTIPLE, Quantization
from tunefarm.kernels.cpu.contraction.narrow_weights import NarrowWeights
from tunefarm.kernels.cpu.contraction.plan import Plan
from tunefarm.kernels.cpu.contraction.task import COLUMNS, DEPTH, K0, N0, ROWS, field
from tunefarm.kernels.cpu.vectors import Piece, Vectors
from tunefarm.kernels.text import Lines, block, float_literal, function

_K, _N, _STEP, _LANE, _RUN, _UNIT = map(Variable, ("k", "n", "step", "lane", "run", "unit"))
_PREFETCH_BYTES = 1024


def pack_weights(plan: Plan, weights: NarrowWeights, vectors: Vectors, symbol: str) -> Lines:
    """Renders the function that packs the weight into panels. What lies past the matrix's edges is zero."""
    lanes, right = weights.lanes, plan.view.right
    unit = Variable("to") + _STEP // weights.steps * weights.unit_bytes
    place = f"({unit} + {weights.byte_of(_STEP % weights.steps, _LANE)})"
    inside = less(_K, weights.depth) & less(_N, weights.columns)
    each_lane = f"for (long lane = 0, n = panel * {lanes}; lane < {lanes}; lane++, n++)"
    if integers := weights.integers:
        source, store, ending = "unsigned char", *_pack_integers(weights, integers, place, str(inside))
    else:
        axes = {"batch": Variable("batch"), "depth": _K, "column": _N}
        offset = " + ".join(str(vectors.offset(right, axis, position)) for axis, position in axes.items())
        source, store, ending = right.dtype.c_type, [f"*(unsigned short *){place} = {inside} ? b[{offset}] : 0;"], []
    panel = [
        f"unsigned char *to = packed + batch * {weights.matrix_bytes} + panel * {weights.panel_bytes}"
        f" + run * {weights.run_bytes};",
        *block(
            f"for (long step = 0, k = run * {weights.run}; step < {weights.run}; step++, k++)", block(each_lane, store)
        ),
        *(block(each_lane, ending) if ending else []),
    ]
    for name, count in (("panel", weights.panels), ("run", weights.runs), ("batch", plan.batch)):
        panel = block(f"for (long {name} = 0; {name} < {count}; {name}++)", panel)
    body = [f"const {source} *b = arguments[0];", "unsigned char *packed = arguments[1];", *panel, "return 0;"]
    comment = f"Arguments: b, and {plan.packed_bytes} bytes for its packed copy, aligned to 64."
    return function(comment, f"int {symbol}(void *const *arguments, void *workspace)", body)


def _pack_integers(weights: NarrowWeights, integers: Quantization, place: str, inside: str) -> tuple[Lines, Lines]:
    """What stores one value, and what stores a run's scale and zero."""
    value = f"b[{_K // (8 // integers.bits) * integers.columns + _N + integers.values_offset}]"
    store = [f"*{place} = {inside} ? {value} : 0;"]
    if integers.bits == 4:
        store = [
            f"const int q = {inside} ? {value} >> k % 2 * 4 & 15 : 0;",
            f"unsigned char *byte = {place};",
            "*byte = step % 8 < 4 ? q : *byte | q << 4;",
        ]
    size, exists = integers.dtype.item_bytes, f"n < {integers.columns}"
    ending = [
        f"const long own = {_RUN * weights.run // integers.group * integers.columns + _N};",
        f"for (long i = 0; i < {size}; i++)",
        f"    to[{_LANE * size + weights.values_bytes} + i] = {exists} ? b[own * {size} + i] : 0;",
        f"to[{_LANE + weights.zeros_offset}] = {exists} ? b[own + {integers.zeros_offset}] : 0;",
    ]
    return store, ending


def panel_at(weights: NarrowWeights, column: Index) -> Index:
    """Where the current depth block starts, in the panel that starts at this column."""
    return field("weights") + column // weights.lanes * weights.panel_bytes + K0 // weights.run * weights.run_bytes


def decode_block(plan: Plan, weights: NarrowWeights, vectors: Vectors) -> Lines:
    """Stands for the usual packing of the right operand, and gives the same layout."""
    vector, whole, width = vectors.type(weights.lanes), Piece(0, weights.lanes, weights.lanes), plan.tile_columns
    start, unit = [], []
    if weights.integers:
        start = [
            f"const {vector} scale = {weights.scales(vectors, _RUN)} * {float_literal(1 / weights.slope)};",
            f"const {vector} zero = {weights.zeros(vectors, _RUN)} * {float_literal(weights.slope)}"
            f" + {float_literal(weights.base)};",
        ]
    for step in range(GROUP_MULTIPLE):
        value = weights.vector(vectors, _UNIT + step // weights.steps * weights.unit_bytes, step % weights.steps, True)
        value = f"({value} - zero) * scale" if weights.integers else value
        unit.append(vectors.store(FLOAT32, Variable("to") + step * width, whole, value))
    stretch_bytes = GROUP_MULTIPLE // weights.steps * weights.unit_bytes
    unit += [f"__builtin_prefetch({_UNIT + (_PREFETCH_BYTES + at)});" for at in range(0, stretch_bytes, 64)]
    advance = f"unit += {stretch_bytes}, to += {GROUP_MULTIPLE * width}"
    run = [
        *start,
        *block(f"for (const unsigned char *unit = run; unit < run + {weights.values_bytes}; {advance})", unit),
    ]
    panel = [
        f"const unsigned char *run = {panel_at(weights, N0 + _N)};",
        f"float *to = {field('packed_right') + (_N - _N % width) * plan.block_depth + _N % width};",
        *block(f"for (long k = 0; k < {DEPTH}; k += {weights.run}, run += {weights.run_bytes})", run),
    ]
    body = block(f"for (long n = 0; n < {COLUMNS}; n += {weights.lanes})", panel)
    return function("Decodes this block of b to float32.", "static void pack_right(const struct task *t)", body)


def prepare_left(plan: Plan, weights: NarrowWeights) -> Lines:
    """Pads the packed rows to whole runs. For integers, it also works out what tiles take off each run's sums."""
    row = [f"float *x = {field('packed_left') + Variable('i') * plan.packed_stride};"]
    if weights.depth % weights.run:
        row.append(
            f"for (long k = {DEPTH}; k < {(DEPTH + (weights.run - 1)) // weights.run * weights.run}; k++) x[k] = 0.0f;"
        )
    if weights.integers:
        constant, share = weights.leak
        pair = ["even += x[step], odd += x[step + 1];"]
        pair += [f"x[step] -= x[step + 1] * {float_literal(share)};"] if share else []
        run = [
            "double even = 0, odd = 0;",
            *block(f"for (long step = 0; step < {weights.run}; step += 2)", pair),
            f"sums[0] = (even + odd) * {weights.slope};",
            f"sums[1] = -{weights.base} * (even + odd) - {constant} * odd;",
        ]
        row.append(f"float *sums = {field('run_sums') + Variable('i') * plan.run_sums_stride};")
        row += block(f"for (long k = 0; k < {DEPTH}; k += {weights.run}, x += {weights.run}, sums += 2)", run)
    comment = "Pads the rows to whole runs."
    if weights.integers:
        comment += " Gives each run its sum, for the zeros, and a start that cancels what is read beside the integers."
    return function(
        comment, "static void prepare_left(const struct task *t)", block(f"for (long i = 0; i < {ROWS}; i++)", row)
    )
