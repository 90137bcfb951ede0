"""The three ways for a warp to multiply its tile: plain FMAs, WMMA, and mma.sync with ldmatrix.

Each keeps `float sums[strips][...]`, where a strip is 16 rows, and defines two functions on it: `multiply`, over the
tiles in shared memory, and `spill`, which lays one strip out in shared memory, row by row.
"""

from tunefarm.kernels.cuda.plan import STRIP_ROWS, WARP, Operand, Plan
from tunefarm.kernels.cuda.text import device, unrolled, vector_at
from tunefarm.kernels.text import C_TYPES, Lines

ENGINE_NAMES = {"fma": "plain FMAs", "wmma": "tensor cores (WMMA)", "mma": "tensor cores (mma.sync)"}
_SHARED = '"r"((unsigned)__cvta_generic_to_shared(p))'


def engines_for(dtype: str, sm: int) -> tuple[str, ...]:
    return ("fma",) if dtype == "float32" else ("wmma",) if sm < 75 else ("mma", "wmma")


def sums_in_a_strip(plan: Plan) -> int:
    return STRIP_ROWS * plan.warp_columns // WARP


def render_engine(plan: Plan) -> Lines:
    helpers, multiply, spill = {"fma": _fma, "wmma": _wmma, "mma": _mma}[plan.engine](plan)
    item, count = C_TYPES[plan.view.left.dtype], sums_in_a_strip(plan)
    tiles = f"const {item} *left, const {item} *right, int row, int column, int lane"
    return [
        *helpers,
        *device(
            "Adds one step's products to the warp's sums.", f"void multiply(float sums[][{count}], {tiles})", multiply
        ),
        *device("Lays one strip's sums out as rows.", "void spill(float *strip, const float *sums, int lane)", spill),
    ]


def _at(operand: Operand, position: str, depth: str) -> str:
    line, at = (position, depth) if operand.along_depth else (depth, position)
    return f"{operand.name} + {operand.name}_at({line}, {at})"


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def _bound(constraint: str, array: str, numbers: range) -> str:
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
    """Both tensor-core engines work in 16 × 16 × 16 pieces."""
    strips, patches = plan.warp_rows // STRIP_ROWS, plan.warp_columns // 16
    step = [
        f"unsigned l[{strips}][{registers}], r[{patches}][{registers}];",
        *unrolled("i", strips, [f"load_left(l[i], {left});"]),
        *unrolled("j", patches, [f"load_right(r[j], {right});"]),
        *unrolled("i", strips, unrolled("j", patches, ["add_product(sums[i] + j * 8, l[i], r[j]);"])),
    ]
    return unrolled("k", plan.block_depth, step, 16)


def wmma_product(layouts: str) -> Lines:
    operands = ", ".join(_registers(first, 8) for first in (0, 8, 16, 0))
    inputs = f"{_bound('r', 'l', range(8))},\n{' ' * 19}{_bound('r', 'r', range(8))}"
    body = _asm(f"wmma.mma.sync.aligned.{layouts}.m16n16k16.f32.f32 {operands}", _bound("+f", "sums", range(8)), inputs)
    return device("", "void add_product(float *sums, const unsigned *l, const unsigned *r)", body)


def _wmma(plan: Plan) -> tuple[Lines, Lines, Lines]:
    layouts = ("row" if plan.left.along_depth else "col", "col" if plan.right.along_depth else "row")
    helpers = []
    for operand, side, layout in zip((plan.left, plan.right), "ab", layouts, strict=True):
        load = f"wmma.load.{side}.sync.aligned.{layout}.m16n16k16.shared.f16 {_registers(0, 8)}, [%8], {operand.stride}"
        body = _asm(load, _bound("=r", "piece", range(8)), _SHARED, memory=True)
        helpers += device("", f"void load_{operand.name}(unsigned *piece, const void *p)", body)
    store = f"wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%0], {_registers(1, 8)}, {plan.strip_stride}"
    body = _asm(store, "", f"{_SHARED}, {_bound('f', 'sums', range(8))}", memory=True)
    helpers += [*wmma_product(".".join(layouts)), *device("", "void store_sums(float *p, const float *sums)", body)]
    multiply = _tensor_steps(plan, 8, _at(plan.left, "row + i * 16", "k"), _at(plan.right, "column + j * 16", "k"))
    return helpers, multiply, unrolled("j", plan.warp_columns // 16, ["store_sums(strip + j * 16, sums + j * 8);"])


def mma_product(sm: int) -> Lines:
    """Turing multiplies 16 × 8 × 8 at once, and later GPUs 16 × 8 × 16."""
    body, pairs = [], 2 if sm >= 80 else 1
    for k in range(0, 2, pairs):
        for half in range(2):
            shapes = ((0, 4), (4, 2 * pairs), (4 + 2 * pairs, pairs), (0, 4))
            operands = ", ".join(_registers(*shape) for shape in shapes)
            left, right = range(2 * k, 2 * (k + pairs)), range(2 * half + k, 2 * half + k + pairs)
            body += _asm(
                f"mma.sync.aligned.m16n8k{8 * pairs}.row.col.f32.f16.f16.f32 {operands}",
                _bound("+f", "sums", range(4 * half, 4 * half + 4)),
                f"{_bound('r', 'l', left)}, {_bound('r', 'r', right)}",
            )
    return device("", "void add_product(float *sums, const unsigned *l, const unsigned *r)", body)


def _mma(plan: Plan) -> tuple[Lines, Lines, Lines]:
    helpers = []
    for operand in (plan.left, plan.right):
        turn = "" if operand.along_depth else ".trans"
        load = f"ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {_registers(0, 4)}, [%4]"
        body = _asm(load, _bound("=r", "piece", range(4)), _SHARED, memory=True)
        comment = "Loads four 8 x 8 matrices. Each eight lanes give the lines of one."
        helpers += device(comment, f"void load_{operand.name}(unsigned *piece, const void *p)", body)

    def lines(operand: Operand, position: str, depth: str) -> str:
        if operand.along_depth:
            return _at(operand, f"{position} + lane % 8", depth)
        return _at(operand, position, f"{depth} + lane % 8")

    odd, upper = "lane / 8 % 2 * 8", "lane / 16 * 8"
    left = lines(plan.left, f"row + i * 16 + {odd}", f"k + {upper}")
    right = lines(plan.right, f"column + j * 16 + {upper}", f"k + {odd}")
    place = f"strip + (lane / 4 + half * 8) * {plan.strip_stride} + j * 8 + lane % 4 * 2"
    store = [
        "const float *pair = sums + j * 4 + half * 2;",
        f"{vector_at('float', 2, place, writable=True)} = {{{{pair[0], pair[1]}}}};",
    ]
    spill = unrolled("j", plan.warp_columns // 8, unrolled("half", 2, store))
    return [*helpers, *mma_product(plan.sm)], _tensor_steps(plan, 4, left, right), spill
