"""The three ways for a warp to multiply its tile: plain FMAs, WMMA, and mma.sync with ldmatrix.

Each keeps `float sums[strips][...]`, where a strip is 16 rows, and defines two functions on it: `multiply`, over the
tiles in shared memory, and `store_accumulators`, which lays one strip out in shared memory, row by row.
"""

import itertools
from collections.abc import Sequence

from tunefarm.core.dtypes import DType
from tunefarm.core.index import Index, Variable, substitute
from tunefarm.kernels.cuda.instructions import Fragment, Instruction, instructions_for
from tunefarm.kernels.cuda.plan import STRIP_ROWS, WARP, Operand, Plan
from tunefarm.kernels.cuda.text import device, unrolled, vector_at
from tunefarm.kernels.text import Lines

ENGINE_NAMES = {"fma": "plain FMAs", "wmma": "tensor cores (WMMA)", "mma": "tensor cores (mma.sync)"}
_SHARED = '"r"((unsigned)__cvta_generic_to_shared(p))'
_LANE, _MATRIX, _I, _J, _K = map(Variable, ("lane", "matrix", "i", "j", "k"))
_PIECE = 16
"""Both tensor-core engines work in pieces of this many rows, columns and steps of the sum."""
# Where in a piece lie the four 8 x 8 matrices that ldmatrix loads, as a row and a column of a or of b.
_QUARTERS = (_MATRIX % 2 * 8, _MATRIX // 2 * 8)


def engines_for(dtype: DType, sm: int) -> tuple[str, ...]:
    return tuple(instructions_for(dtype, sm)) or ("fma",)


def sums_in_a_strip(plan: Plan) -> int:
    return STRIP_ROWS * plan.warp_columns // WARP


def render_engine(plan: Plan) -> Lines:
    helpers, multiply, store = {"fma": _fma, "wmma": _wmma, "mma": _mma}[plan.engine](plan)
    item, count = plan.dtype.c_type, sums_in_a_strip(plan)
    tiles = f"const {item} *left, const {item} *right, int row, int column, int lane"
    return [
        *helpers,
        *device(
            "Adds one step's products to the warp's sums.", f"void multiply(float sums[][{count}], {tiles})", multiply
        ),
        *device(
            "Lays one strip's sums out as rows.",
            "void store_accumulators(float *strip, const float *sums, int lane)",
            store,
        ),
    ]


def _at(operand: Operand, position: Index | str, depth: Index | str) -> str:
    line, at = (position, depth) if operand.along_depth else (depth, position)
    return f"{operand.name} + {operand.name}_at({line}, {at})"


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def _bound(constraint: str, array: str, numbers: Sequence[int]) -> str:
    return ", ".join(f'"{constraint}"({array}[{number}])' for number in numbers)


def _asm(instruction: str, outputs: str, inputs: str, *, memory: bool = False) -> Lines:
    clobber = ' : "memory"' if memory else ""
    return [f'asm volatile("{instruction};"', f"             : {outputs}", f"             : {inputs}{clobber});"]


def _fma(plan: Plan) -> tuple[Lines, Lines, Lines]:
    """Lanes form 4 rows of 8, and each holds 4 × 4 sums of every 16 × 32 patch."""
    strips, patches = plan.warp_rows // STRIP_ROWS, plan.warp_columns // 32

    def own(operand: Operand, value: str) -> str:
        """Where a lane's four values lie, so that it reads 16 bytes at a time and neighbours use other banks."""
        lane, lanes = ("lane / 8", 4) if operand is plan.left else ("lane % 8", 8)
        return f"{lane} + {value} * {lanes}" if operand.along_depth else f"{lane} * 4 + {value}"

    def load(operand: Operand, count: int, start: str) -> Lines:
        name = operand.name[0]
        if operand.along_depth:
            source, value = _at(operand, f"{start} + {own(operand, 'v')}", "k"), f"{name}[i][v][w]"
        else:
            source, value = _at(operand, f"{start} + {own(operand, '0')}", "k + v"), f"{name}[i][w][v]"
        four = [f"const Vector<float, 4> four = read_four({source});"]
        four += unrolled("w", 4, [f"{value} = four.item[w];"])
        return [f"float {name}[{count}][4][4];", *unrolled("i", count, unrolled("v", 4, four))]

    product = ["sums[i][j * 16 + v * 4 + w] += l[i][v][d] * r[j][w][d];"]
    products = unrolled("i", strips, unrolled("v", 4, unrolled("j", patches, unrolled("w", 4, product))))
    step = [*load(plan.left, strips, "row + i * 16"), *load(plan.right, patches, "column + i * 32")]
    multiply = unrolled("k", plan.block_depth, [*step, *unrolled("d", 4, products)], 4)
    line = f"strip + ({own(plan.left, 'v')}) * {plan.strip_stride} + j * 32"
    if plan.right.along_depth:
        store = unrolled("w", 4, [f"*({line} + {own(plan.right, 'w')}) = sums[j * 16 + v * 4 + w];"])
    else:
        target = vector_at("float", 4, f"{line} + lane % 8 * 4", writable=True)
        store = [
            "const float *four = sums + j * 16 + v * 4;",
            f"{target} = {{{{four[0], four[1], four[2], four[3]}}}};",
        ]
    return [], multiply, unrolled("j", patches, unrolled("v", 4, store))


def _tensor_steps(plan: Plan, registers: int, left: str, right: str) -> Lines:
    strips, patches = plan.warp_rows // STRIP_ROWS, plan.warp_columns // _PIECE
    step = [
        f"unsigned l[{strips}][{registers}], r[{patches}][{registers}];",
        *unrolled("i", strips, [f"load_left(l[i], {left});"]),
        *unrolled("j", patches, [f"load_right(r[j], {right});"]),
        *unrolled("i", strips, unrolled("j", patches, ["add_product(sums[i] + j * 8, l[i], r[j]);"])),
    ]
    return unrolled("k", plan.block_depth, step, _PIECE)


def render_product(instruction: Instruction, layouts: str = "row.col") -> Lines:
    """Adds one piece's product, in as many instructions as that takes."""
    (_, columns, depth), count, body = instruction.shape, instruction.c.elements, []
    for k, n in itertools.product(range(0, _PIECE, depth), range(0, _PIECE, columns)):
        left, right = _held_in(instruction, instruction.a, (0, k)), _held_in(instruction, instruction.b, (k, n))
        shapes = ((0, count), (count, len(left)), (count + len(left), len(right)), (0, count))
        first = n // columns * count
        body += _asm(
            f"{instruction.opcode.format(layouts)} {', '.join(_registers(*shape) for shape in shapes)}",
            _bound("+f", "sums", range(first, first + count)),
            f"{_bound('r', 'l', left)},\n{' ' * 19}{_bound('r', 'r', right)}",
        )
    return device("", "void add_product(float *sums, const unsigned *l, const unsigned *r)", body)


def _held_in(instruction: Instruction, fragment: Fragment, corner: tuple[int, int]) -> Sequence[int]:
    """Which of a piece's registers make the fragment at that corner."""
    elements = range(0, fragment.elements, instruction.elements_in_a_register)
    if fragment.layout is None:
        return range(len(elements))
    quarters = [_quarter(number) for number in range(4)]
    positions = (fragment.position(0, element) for element in elements)
    return [quarters.index((corner[0] + row, corner[1] + column)) for row, column in positions]


def _quarter(matrix: Index) -> tuple[Index, Index]:
    row, column = (substitute(one, {_MATRIX.name: matrix}) for one in _QUARTERS)
    return row, column


def _wmma(plan: Plan) -> tuple[Lines, Lines, Lines]:
    layouts = ("row" if plan.left.along_depth else "col", "col" if plan.right.along_depth else "row")
    helpers = []
    for operand, side, layout in zip((plan.left, plan.right), "ab", layouts, strict=True):
        load = f"wmma.load.{side}.sync.aligned.{layout}.m16n16k16.shared.f16 {_registers(0, 8)}, [%8], {operand.stride}"
        body = _asm(load, _bound("=r", "piece", range(8)), _SHARED, memory=True)
        helpers += device("", f"void load_{operand.name}(unsigned *piece, const void *p)", body)
    store = f"wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%0], {_registers(1, 8)}, {plan.strip_stride}"
    body = _asm(store, "", f"{_SHARED}, {_bound('f', 'sums', range(8))}", memory=True)
    helpers += [
        *render_product(plan.instruction, ".".join(layouts)),
        *device("", "void store_fragment(float *p, const float *sums)", body),
    ]
    multiply = _tensor_steps(plan, 8, _at(plan.left, "row + i * 16", "k"), _at(plan.right, "column + j * 16", "k"))
    return helpers, multiply, unrolled("j", plan.warp_columns // 16, ["store_fragment(strip + j * 16, sums + j * 8);"])


def _mma(plan: Plan) -> tuple[Lines, Lines, Lines]:
    helpers = []
    for operand in (plan.left, plan.right):
        turn = "" if operand.along_depth else ".trans"
        load = f"ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {_registers(0, 4)}, [%4]"
        body = _asm(load, _bound("=r", "piece", range(4)), _SHARED, memory=True)
        comment = "Loads four 8 x 8 matrices. Each eight lanes give the lines of one."
        helpers += device(comment, f"void load_{operand.name}(unsigned *piece, const void *p)", body)

    def lines(operand: Operand, position: Index, depth: Index) -> str:
        if operand.along_depth:
            return _at(operand, position + _LANE % 8, depth)
        return _at(operand, position, depth + _LANE % 8)

    down, across = _quarter(_LANE // 8)
    left = lines(plan.left, Variable("row") + _I * _PIECE + down, _K + across)
    right = lines(plan.right, Variable("column") + _J * _PIECE + across, _K + down)
    columns, sums = plan.instruction.shape[1], plan.instruction.c
    row, column = sums.position(_LANE, Variable("half") * 2)
    place = Variable("strip") + row * plan.strip_stride + _J * columns + column
    pair = [
        f"const float *pair = sums + j * {sums.elements} + half * 2;",
        f"{vector_at('float', 2, place, writable=True)} = {{{{pair[0], pair[1]}}}};",
    ]
    store = unrolled("j", plan.warp_columns // columns, unrolled("half", sums.elements // 2, pair))
    return [*helpers, *render_product(plan.instruction)], _tensor_steps(plan, 4, left, right), store
