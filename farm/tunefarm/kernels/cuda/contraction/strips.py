"""The strip of shared memory through which a block's sums pass, so that each thread gets adjacent columns.

A strip has 16 lines for each band of warps. Warps that share out the reduction have one each, and readers add them up.
"""

from tunefarm.core.index import Index, Variable
from tunefarm.kernels.cuda.contraction.engines.base import LANE, PIECE_ROWS
from tunefarm.kernels.cuda.contraction.plan import Plan
from tunefarm.kernels.cuda.text import device, unrolled, vector_at
from tunefarm.kernels.text import Lines

_LINE, _AT, _E = map(Variable, ("line", "at", "e"))


def render_strips(plan: Plan) -> Lines:
    engine, count = plan.engine, plan.engine.adjacent
    element = Variable("e", high=engine.elements - 1, multiple=count)
    line = _LINE + engine.line(LANE, element)
    column = _AT + engine.column(Variable("j", high=engine.column_pieces - 1), LANE, element)
    target = vector_at("float", count, f"strip + strip_at({line}, {column})", writable=True)
    values = ", ".join(f"sums[j][{_E + v}]" for v in range(count))
    store = unrolled(
        "j", engine.column_pieces, unrolled("e", engine.elements, [f"{target} = {{{{{values}}}}};"], count)
    )
    swapped = "at / 8 ^ at / 32 ^ line / 4" if plan.out_width > 4 else "at / 8 ^ line / 4"
    return [
        *device(
            "Some groups of eight sums have their halves swapped, so that lanes which each read one use all banks.",
            "unsigned strip_at(unsigned line, unsigned at)",
            [f"return line * {plan.strip_stride} + (at ^ ({swapped}) % 2 * 4);"],
        ),
        *device(
            "Lays a row of pieces out, from a line and a column of the strip.",
            f"void store_accumulators(float *strip, const float sums[][{engine.elements}], int line, int at, int lane)",
            store,
        ),
    ]


def row_of_line(plan: Plan, piece: Index, line: Index) -> Index:
    return line // PIECE_ROWS * plan.warp_rows + plan.engine.row(piece, line % PIECE_ROWS)


def read_sums(plan: Plan, width: int, at: Index) -> Lines:
    """Declares `values`: so many sums of `line`, from a column that is a multiple of that."""
    return [f"float values[{width}];", *_read(plan, width, at)]


def read_shifted_sums(plan: Plan, width: int, at: Variable) -> Lines:
    """Does what `read_sums` does from any column: it reads the aligned chunks around the sums, and shifts."""
    lines = [f"float values[{width + 4}];", *_read(plan, width + 4, at // 4 * 4, wrap=True)]
    for by in (2, 1):
        choice = [f"const float near = values[v], far = values[v + {by}];", f"values[v] = {at} & {by} ? far : near;"]
        lines += unrolled("v", width + by - 1, choice)
    return lines


def _read(plan: Plan, width: int, at: Index, *, wrap: bool = False) -> Lines:
    count = min(4, width)
    column = at + Variable("first", high=width - count, multiple=count)
    address = f"strip + part * {plan.strip_size} + strip_at(line, {column % plan.strip_columns if wrap else column})"
    read = f"read_four({address})" if count == 4 else vector_at("float", count, address)
    add = [
        f"const Vector<float, {count}> read = {read};",
        *unrolled("v", count, ["values[first + v] = part ? values[first + v] + read.item[v] : read.item[v];"]),
    ]
    return unrolled("part", plan.depth_warps, unrolled("first", width, add, count))
