"""Moves an operand's tile from global memory into registers, and from there into shared memory."""

from tunefarm.kernels.cuda.plan import Operand, Plan
from tunefarm.kernels.cuda.text import address, device, pointer, unrolled, vector_at
from tunefarm.kernels.text import C_TYPES, Lines, block


def register_type(operand: Operand) -> tuple[str, int]:
    """What holds one copy. Halves stay packed in pairs."""
    size_bytes = operand.width * operand.tensor.item_bytes
    return ("unsigned short", 1) if size_bytes == 2 else ("unsigned", size_bytes // 4)


def held(operand: Operand, name: str) -> str:
    return "Vector<{}, {}> {}[{}]".format(*register_type(operand), name, operand.passes)


def render_copying(plan: Plan, operand: Operand) -> Lines:
    return [*render_locating(operand), *_fetch(plan, operand), *_stash(plan, operand)]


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
    slot = f"thread / {per_line}"
    if operand.width == operand.chunk and per_line < 8 and not operand.swizzled:
        # Eight threads store at once. Short padded lines fall in different banks only if they lie this far apart.
        together = 8 // per_line
        slot = f"thread / {8 * per_line} * 8 + {slot} % {together} * {per_line} + thread / 8 % {per_line}"
    if per_line <= threads:
        place = f"line = {slot} + pass * {threads // per_line}, at = thread % {per_line} * {operand.width}"
    else:
        turns = per_line // threads
        place = f"line = pass / {turns}, at = (thread + pass % {turns} * {threads}) * {operand.width}"
    if operand.copies < threads:
        body = block(f"if (thread < {operand.copies})", body)
    return [thread_number(plan), *unrolled("pass", operand.passes, [f"const int {place};", *body])]


def thread_number(plan: Plan) -> str:
    """The remainder changes nothing, but shows the compiler that divisions of it are shifts."""
    return f"const int thread = threadIdx.x % {plan.threads};"


def _fetch(plan: Plan, operand: Operand) -> Lines:
    across, down = ("line", "at") if operand.along_depth else ("at", "line")
    extent, position = plan.view.extents[operand.axis], f"first + {across}"
    if extent % operand.size:
        position = f"min({position}, (Index){extent - (1 if operand.along_depth else operand.width)})"
    load = vector_at(
        *register_type(operand), address(operand.tensor, {"batch": "batch", operand.axis: "i", "depth": "k"})
    )
    body = [f"const Index i = {position}, k = k0 + {down};", f"held[pass] = {load};"]
    if plan.splits * plan.steps * plan.block_depth != plan.depth:
        body[1:] = ["held[pass] = {};", f"if (k < {plan.depth}) {body[1]}"]
    comment = "Past the reduction's end it takes zeros. Past the other edge it repeats values, whose sums are dropped."
    parameters = f"{held(operand, 'held')}, {pointer(operand.tensor)}, Index batch, Index first, Index k0"
    return device(comment, f"void fetch_{operand.name}({parameters})", _each_copy(plan, operand, body))


def _stash(plan: Plan, operand: Operand) -> Lines:
    store = vector_at(*register_type(operand), f"tile + {operand.name}_at(line, at)", writable=True)
    parameters = f"{C_TYPES[operand.tensor.dtype]} *tile, const {held(operand, 'held')}"
    return device("", f"void stash_{operand.name}({parameters})", _each_copy(plan, operand, [f"{store} = held[pass];"]))
