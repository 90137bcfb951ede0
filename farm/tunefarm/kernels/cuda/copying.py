"""Moves an operand's tile from global memory into registers, and from there into shared memory."""

from tunefarm.core.elementwise import X
from tunefarm.core.index import Index, Variable, ceil_div, less, minimum
from tunefarm.kernels.cuda.access import V, load_into, narrowed, printer, widened
from tunefarm.kernels.cuda.plan import Operand, Plan
from tunefarm.kernels.cuda.text import device, pointer, unrolled, vector_at
from tunefarm.kernels.text import Lines, guarded


def register_type(operand: Operand) -> tuple[str, int]:
    """What holds one copy. Narrow elements stay packed in words."""
    size_bytes = operand.width * operand.tensor.item_bytes
    return (operand.tensor.dtype.c_type, operand.width) if size_bytes < 4 else ("unsigned", size_bytes // 4)


def held(operand: Operand, name: str) -> str:
    return "Vector<{}, {}> {}[{}]".format(*register_type(operand), name, operand.passes)


def render_copying(plan: Plan, operand: Operand) -> Lines:
    return [*render_locating(operand), *_fetch(plan, operand), *_stage(plan, operand)]


def render_locating(operand: Operand) -> Lines:
    chunks = min(8, operand.length // operand.chunk)
    offset, comment = f"line * {operand.stride} + at", "Lines are padded to an odd number of 16-byte chunks"
    if operand.swizzled:
        offset = f"line * {operand.stride} + (at ^ (line & {8 - 8 // chunks}) * {operand.chunk * chunks // 8})"
        comment = "Each line has its 16-byte chunks in an order of its own"
    along = "the reduction" if operand.along_depth else f"the {operand.axis}s"
    comment = f"The {operand.name} tile: {operand.lines} lines along {along}. {comment}, against bank conflicts."
    return device(comment, f"int {operand.name}_at(int line, int at)", [f"return {offset};"])


def _each_copy(plan: Plan, operand: Operand, body: Lines) -> Lines:
    """A thread's copies lie at constant distances from its first, so that they need one address between them."""
    per_line, threads = operand.length // operand.width, plan.threads
    thread, turn = Variable("thread"), Variable("pass")
    slot = thread // per_line
    if operand.width == operand.chunk and per_line < 8 and not operand.swizzled:
        # Eight threads store at once. Short padded lines fall in different banks only if they lie this far apart.
        slot = thread // (8 * per_line) * 8 + slot % (8 // per_line) * per_line + thread // 8 % per_line
    if per_line <= threads:
        line, at = slot + turn * (threads // per_line), thread % per_line * operand.width
    else:
        turns = per_line // threads
        line, at = turn // turns, (thread + turn % turns * threads) * operand.width
    body = guarded(less(Variable("thread", high=threads - 1), operand.copies), body)
    return [thread_number(plan), *unrolled("pass", operand.passes, [f"const int line = {line}, at = {at};", *body])]


def thread_number(plan: Plan) -> str:
    """The remainder changes nothing, but shows the compiler that divisions of it are shifts."""
    return f"const int thread = threadIdx.x % {plan.threads};"


def _fetch(plan: Plan, operand: Operand) -> Lines:
    tensor, size = operand.tensor, operand.size
    line = Variable("line", high=operand.lines - 1)
    at = Variable("at", high=operand.length - 1, multiple=operand.width)
    across, down = (line, at) if operand.along_depth else (at, line)
    extent = plan.view.extents[operand.axis]
    first = Variable("first", high=(ceil_div(extent, size) - 1) * size)
    position: Index = minimum(first + across, extent - across.multiple)
    depth = Variable("d", high=plan.splits * plan.steps * plan.block_depth - 1)
    place = {"batch": Variable("batch"), operand.axis: Variable("i"), "depth": depth}
    body = [f"const Index i = {position}, d = k0 + {down};"]
    body += load_into("held[pass]", register_type(operand), tensor, place, tensor.inside({"depth": depth}))
    comment = "Past the reduction's end it takes zeros. Past the other edge it repeats values, whose sums are dropped."
    parameters = f"{held(operand, 'held')}, {pointer(tensor)}, Index batch, Index first, Index k0"
    return device(comment, f"void fetch_{operand.name}({parameters})", _each_copy(plan, operand, body))


def _stage(plan: Plan, operand: Operand) -> Lines:
    """Elements are decoded here and not as they are fetched, so that nothing waits for a load before the barrier."""
    tensor, item, address = operand.tensor, operand.dtype.c_type, f"tile + {operand.name}_at(line, at)"
    if tensor.dtype is operand.dtype and tensor.decode is X:
        body = [f"{vector_at(*register_type(operand), address, writable=True)} = held[pass];"]
    else:
        value = narrowed(operand.dtype, printer(tensor.decode, widened(tensor.dtype, f"stored[{V}]")))
        body = [
            f"{tensor.dtype.c_type} stored[{operand.width}];",
            "memcpy(stored, &held[pass], sizeof stored);",
            f"Vector<{item}, {operand.width}> decoded;",
            *unrolled(V.name, operand.width, [f"decoded.item[{V}] = {value};"]),
            f"{vector_at(item, operand.width, address, writable=True)} = decoded;",
        ]
    parameters = f"{item} *tile, const {held(operand, 'held')}"
    return device("", f"void stage_{operand.name}({parameters})", _each_copy(plan, operand, body))
