"""Moves an operand's tile from global memory into registers, and from there into shared memory."""

from tunefarm.core.elementwise import X
from tunefarm.core.index import Index, Variable, ceil_div, less, minimum
from tunefarm.kernels.cuda.access import V, load_into, narrowed, printer, register_type, widened
from tunefarm.kernels.cuda.contraction.plan import Plan
from tunefarm.kernels.cuda.contraction.tiles import Tile, render_locating
from tunefarm.kernels.cuda.text import device, pointer, thread_mapping, thread_number, unrolled, vector_at
from tunefarm.kernels.cuda.unaligned import fetch_unaligned
from tunefarm.kernels.text import Lines, guarded


def _register_type(tile: Tile) -> tuple[str, int]:
    return register_type(tile.tensor, tile.width)


def staging_registers(tile: Tile, name: str) -> str:
    """Declares a thread's share of a tile on its way to shared memory."""
    if tile.unaligned:
        return f"Unaligned<{tile.tensor.dtype.c_type}, {tile.width}> {name}[{tile.passes}]"
    return "Vector<{}, {}> {}[{}]".format(*_register_type(tile), name, tile.passes)


def render_copying(plan: Plan, tile: Tile) -> Lines:
    return [*render_locating(tile), *_fetch(plan, tile), *_stage(tile)]


def _each_copy(tile: Tile, body: Lines) -> Lines:
    per_line = tile.length // tile.width
    thread: Index = Variable("thread", high=tile.threads - 1)
    if tile.width == tile.chunk and per_line in (2, 4) and not tile.swizzled:
        # Eight threads store at once. Short padded lines fall in different banks only if they lie this far apart.
        slot = thread // (8 * per_line) * 8 + thread // per_line % (8 // per_line) * per_line + thread // 8 % per_line
        thread = slot * per_line + thread % per_line
    line, at = thread_mapping(thread, Variable("pass", high=tile.passes - 1), tile.threads, per_line)
    if tile.copies % tile.threads:
        body = guarded(less(Variable("line"), tile.lines), body)
    each = [f"const int line = {line}, at = {at * tile.width};", *body]
    return [thread_number(tile.threads), *unrolled("pass", tile.passes, each)]


def _fetch(plan: Plan, tile: Tile) -> Lines:
    tensor, extent, slot = tile.tensor, plan.view.extents[tile.axis], tile.size // plan.block_batch
    sizes = plan.view.sizes
    line, at = Variable("line", high=tile.lines - 1), Variable("at", high=tile.length - 1, multiple=tile.width)
    across, down = (line, at) if tile.along_depth else (at, line)
    first = Variable("first", high=(ceil_div(extent, slot) - 1) * slot)
    last = sizes[tile.axis] - (1 if tile.unaligned else across.multiple)
    depth = Variable("d", high=plan.splits * plan.steps * plan.block_depth - 1)
    place: dict[str, Index] = {"batch": Variable("batch"), tile.axis: Variable("i"), "depth": depth}
    body = [f"const Index i = {minimum(first + across % slot, last)}, d = k0 + {down};"]
    if plan.block_batch > 1:
        body.append(f"const Index matrix = {minimum(place['batch'] + across // slot, sizes['batch'] - 1)};")
        place["batch"] = Variable("matrix")
    inside = tensor.inside({"depth": depth})
    if tile.unaligned:
        count = minimum(sizes["depth"] - depth, tile.width) if tile.along_depth else tile.width
        body += [] if inside.always else ["held[pass] = {};"]
        body += guarded(inside, [f"held[pass] = {fetch_unaligned(tensor, tile.width, place, count)};"])
    else:
        body += load_into("held[pass]", _register_type(tile), tensor, place, inside)
    comment = "Past the reduction's end it takes zeros. Past the other edge it repeats values, whose sums are dropped."
    parameters = f"{staging_registers(tile, 'held')}, {pointer(tensor)}, Index batch, Index first, Index k0"
    parameters += plan.size_parameters[0]
    return device(comment, f"void fetch_{tile.name}({parameters})", _each_copy(tile, body))


def _stage(tile: Tile) -> Lines:
    """Elements are shifted and decoded here, and not as they are fetched, so that nothing waits for a load sooner."""
    tensor, item, address = tile.tensor, tile.dtype.c_type, f"tile + {tile.name}_at(line, at)"
    vector = "Vector<{}, {}>".format(*_register_type(tile))
    copy = f"shifted<{vector}>(held[pass])" if tile.unaligned else "held[pass]"
    if tensor.dtype is tile.dtype and tensor.decode is X:
        body = [f"{vector_at(*_register_type(tile), address, writable=True)} = {copy};"]
    else:
        value = narrowed(tile.dtype, printer(tensor.decode, widened(tensor.dtype, f"stored[{V}]")))
        body = [
            f"const {vector} copy = {copy};",
            f"{tensor.dtype.c_type} stored[{tile.width}];",
            "memcpy(stored, &copy, sizeof stored);",
            f"Vector<{item}, {tile.width}> decoded;",
            *unrolled(V.name, tile.width, [f"decoded.item[{V}] = {value};"]),
            f"{vector_at(item, tile.width, address, writable=True)} = decoded;",
        ]
    signature = f"void stage_{tile.name}({item} *tile, const {staging_registers(tile, 'held')})"
    return device("", signature, _each_copy(tile, body))
