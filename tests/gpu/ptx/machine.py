"""Runs PTX with numpy, for all threads of several blocks at once. It says what a kernel computes, never how fast."""

import functools
import math
import re

import numpy as np

from tests.gpu.ptx import matrices, tensor_core
from tests.gpu.ptx.arithmetic import OPERATIONS, TYPES
from tests.gpu.ptx.memory import WARP, BadAccessError, GlobalMemory, KernelError, SharedMemory
from tests.gpu.ptx.parser import UnsupportedError

_THREADS_AT_ONCE = 4096
_FORMS = {
    r"ld\.param\.([ubf]32|[ub]64)": "load_parameter",
    r"ld\.(const)(?:\.v[24])?\.([busf]32)": "load",
    r"(?:atom|red)\.global\.add\.(f32|u32)": "add_atomically",
    r"ld\.global(?:\.nc)?\.u8": "load_byte",
    r"ld\.(global)(?:\.nc)?(?:\.L1::no_allocate)?(?:\.v[24])?\.([bus]16|[busf]32|[bus]64)": "load",
    r"ld\.(shared)(?:\.v[24])?\.([bus]16|[busf]32|[bus]64)": "load",
    r"st\.(global|shared)(?:\.v[24])?\.([bus]16|[busf]32|[bus]64)": "store",
    r"ldmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16": "load_matrices",
    r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.f16\.f16\.f32": "mma",
    r"mma\.sync\.aligned\.m8n8k4\.(row|col)\.(row|col)\.f32\.f16\.f16\.f32": "m8n8k4",
    r"wmma\.load\.([ab])\.sync\.aligned\.(row|col)\.m16n16k16\.shared\.f16": "wmma_load",
    r"wmma\.mma\.sync\.aligned\.(row|col)\.(row|col)\.m16n16k16\.f32\.f32": "wmma",
    r"wmma\.store\.d\.sync\.aligned\.row\.m16n16k16\.shared\.f32": "wmma_store",
    r"bar\.warp\.sync": "sync_warp",
    r"shfl\.sync\.(bfly|down|idx)\.b32": "shuffle",
    r"vote\.sync\.any\.pred": "vote",
    r"(bra)(?:\.uni)?|(bar\.sync)|(ret)|(trap)": "control",
}
_TOGETHER = {"load_matrices", "mma", "m8n8k4", "wmma_load", "wmma", "wmma_store", "sync_warp", "shuffle", "vote"}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_PRED, _U32, _S32, _S64 = (TYPES[kind] for kind in ("pred", "u32", "s32", "s64"))


@functools.cache
def _form(opcode):
    if opcode in OPERATIONS:
        return "compute", (OPERATIONS[opcode],)
    for pattern, method in _FORMS.items():
        if found := re.fullmatch(pattern, opcode):
            return method, tuple(filter(None, found.groups())) if method == "control" else found.groups()
    raise UnsupportedError(f"the instruction {opcode}")


def launch(entry, grid, block, shared_bytes, addresses, arrays, *, only_blocks=list, profile=None):
    """Runs one kernel on the arrays' own memory. `addresses` are its parameters."""
    forms = [_form(instruction.opcode) for instruction in entry.instructions]
    if math.prod(block) % WARP:
        raise UnsupportedError("a launch that is not whole warps")
    if math.prod(block) > entry.most_threads:
        raise KernelError("more threads than its launch bounds allow")
    blocks, memory = np.array(only_blocks(range(math.prod(grid)))), GlobalMemory([*arrays, *entry.constants.values()])
    parameters, step = (
        dict(zip(entry.parameters, addresses, strict=False)),
        max(1, _THREADS_AT_ONCE // math.prod(block)),
    )
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), step):
            Threads(entry, blocks[first : first + step], grid, block, shared_bytes, parameters, memory, profile).run(
                forms
            )


class Threads:
    def __init__(self, entry, blocks, grid, shape, shared_bytes, parameters, memory, profile):
        size, shared_bytes = math.prod(shape), shared_bytes + entry.static_bytes
        self._entry, self._size, self._parameters, self._profile = entry, size, parameters, profile
        self._global, self._shared = memory, SharedMemory(len(blocks), size, shared_bytes)
        self._count = len(blocks) * size
        block, thread = np.repeat(blocks, size), np.arange(self._count) % size
        self._in_grid = block * size + thread
        self._registers = {name: np.full(self._count, at, "u8") for name, at in entry.symbols.items()}
        self._registers["%laneid"] = (thread % WARP).astype("u4")
        for name, numbers, sizes in (("tid", thread, shape), ("ctaid", block, grid)):
            for axis, own, count in zip("xyz", np.unravel_index(numbers, sizes, order="F"), sizes, strict=True):
                self._registers[f"%{name}.{axis}"] = own.astype("u4")
                self._registers[f"%n{name}.{axis}"] = np.full(self._count, count, "u4")
        self._mask = self._active = None
        self._partly, self._immediates = False, {}

    def run(self, forms):
        """Threads at the lowest address go first, so that those which took different branches meet again."""
        ready, waiting = {0: np.ones(self._count, bool)}, {}
        while ready or waiting:
            if not ready:
                ready, waiting = self._release(waiting), {}
            at = next((at for at in sorted(ready) if forms[at][0] not in _TOGETHER or _whole_warps(ready[at])), None)
            if at is None:
                raise KernelError(f"only part of a warp reaches {self._entry.instructions[min(ready)].text}")
            mask = ready.pop(at)
            at = self._run_straight(forms, at, mask, ready)
            instruction, (method, words) = self._entry.instructions[at], forms[at]
            if method != "control":
                _join(ready, at, mask)
                continue
            taken = self._guarded(instruction, mask)
            _join(ready, at + 1, mask ^ taken)
            if words == ("bra",):
                _join(ready, self._entry.labels[instruction.operands[0]], taken)
            elif words == ("bar.sync",):
                _join(waiting, at + 1, taken)
            elif words == ("trap",) and taken.any():
                raise KernelError("it trapped")

    def _run_straight(self, forms, start, mask, ready):
        """Returns where it stopped: at control flow, at other threads, or where it needs the rest of a warp."""
        active = mask.nonzero()[0]
        whole, instructions = len(active) == self._count or _whole_warps(mask), self._entry.instructions
        for at in range(start, len(forms)):
            instruction, (method, words) = instructions[at], forms[at]
            if method == "control" or at in ready or (not whole and method in _TOGETHER):
                return at
            self._mask, self._active = mask, active
            if instruction.guard:
                if method in _TOGETHER:
                    raise UnsupportedError(f"a guard on {instruction.opcode}")
                self._mask = self._guarded(instruction, mask)
                self._active = self._mask.nonzero()[0]
                if not len(self._active):
                    continue
            self._partly = len(self._active) < self._count
            try:
                _METHODS[method](self, instruction, *words)
            except KernelError as error:
                raise type(error)(f"{error}, at {instruction.text[:80]}") from None
        raise KernelError("it ran past its end")

    def _release(self, waiting):
        arrived = np.array([mask.reshape(-1, self._size).any(axis=1) for mask in waiting.values()])
        if (arrived.sum(axis=0) > 1).any():
            raise KernelError("threads of one block wait at different barriers")
        self._shared.sync_blocks(arrived.any(axis=0))
        return waiting

    def _guarded(self, instruction, mask):
        if not instruction.guard:
            return mask
        guard = self._read(instruction.guard, _PRED)
        return mask & (~guard if instruction.negated else guard)

    def _read(self, operand, dtype):
        """A register keeps the type that it was written as. Registers share arrays, so none may be changed."""
        value = self._registers.get(operand)
        if value is None:
            return self._read_other(operand, dtype)
        if value.dtype is dtype:
            return value
        if value.itemsize < dtype.itemsize:
            raise UnsupportedError(f"reading {operand} as {dtype}")
        if value.itemsize > dtype.itemsize:
            value = value.view(_UNSIGNED[value.itemsize]).astype(_UNSIGNED[dtype.itemsize])
        return value.view(dtype)

    def _read_other(self, operand, dtype):
        if isinstance(operand, int):
            if (value := self._immediates.get((operand, dtype))) is None:
                number = bool(operand) if dtype is _PRED else operand % 256**dtype.itemsize
                value = np.full(self._count, number, _UNSIGNED[dtype.itemsize]).view(dtype)
                self._immediates[operand, dtype] = value
            return value
        if isinstance(operand, tuple):  # Narrow registers, packed.
            return self._elements(operand, _UNSIGNED[dtype.itemsize // len(operand)]).view(dtype)[:, 0]
        if not re.fullmatch(r"%(p|rs|r|rd|f)\d+", operand):
            raise UnsupportedError(f"the operand {operand}")
        return self._read_other(0, dtype)  # An unset register may be anything.

    def _write(self, name, value):
        if isinstance(name, tuple):
            parts = np.ascontiguousarray(value)[:, None].view(_UNSIGNED[value.itemsize // len(name)])
            for one, part in zip(name, parts.T.copy(), strict=True):
                self._write(one, part)
            return
        if value.itemsize < (size_bytes := _least_bytes(name)):
            value = value.astype(f"{'i' if value.dtype.kind == 'i' else 'u'}{size_bytes}")
        if self._partly and (old := self._registers.get(name)) is not None:
            if old.dtype is not value.dtype:
                value, old = value.view(_UNSIGNED[value.itemsize]), old.view(_UNSIGNED[old.itemsize])
            value = np.where(self._mask, value, old)
        self._registers[name] = value

    def _of_active(self, values):
        return values.take(self._active, 0) if self._partly else values

    def _elements(self, operands, dtype):
        """[thread, register]"""
        operands = operands if isinstance(operands, tuple) else [operands]
        return np.array([self._read(one, dtype) for one in operands]).T.copy()

    def _write_elements(self, names, values):
        if self._partly:
            columns = np.zeros((values.shape[1], self._count), values.dtype)
            columns[:, self._active] = values.T
        else:
            columns = values.T.copy()
        for name, column in zip(names if isinstance(names, tuple) else [names], columns, strict=True):
            self._write(name, column)

    def _addresses(self, address):
        base = self._registers.get(address.base)
        start = self._read(address.base, _S32 if base is None or base.itemsize == 4 else _S64)
        return np.add(self._of_active(start), address.offset, dtype=_S64)

    def _compute(self, instruction, operation):
        result, *inputs = instruction.operands
        if len(inputs) != len(operation.inputs):
            raise UnsupportedError(f"{instruction.opcode} with {len(inputs)} inputs")
        value = operation.compute(*map(self._read, inputs, operation.inputs))
        self._write(result, np.asarray(value, operation.result))

    def _load_parameter(self, instruction, kind):
        bits = np.full(self._count, self._parameters[instruction.operands[1].base], "u8")
        self._write(instruction.operands[0], bits.astype(f"u{TYPES[kind].itemsize}"))

    def _add_atomically(self, instruction, kind):
        """What it would return is not given, since that depends on an order which is not modelled."""
        *result, address, value = instruction.operands
        if result and sum(result[0] in one.operands for one in self._entry.instructions) > 1:
            raise UnsupportedError("using what an atomic returns")
        self._global.add(self._addresses(address), self._of_active(self._read(value, TYPES[kind])))

    def _space(self, space, kind, addresses, size_bytes):
        space = space.replace("const", "global")
        threads = self._of_active(self._in_grid) if space == "global" else self._active
        if self._profile and space == "global":
            self._profile.global_access(kind, addresses, size_bytes, threads)
        elif self._profile:
            self._profile.shared_access(addresses, size_bytes, threads)
        return self._global if space == "global" else self._shared, threads

    def _load(self, instruction, space, kind):
        names, addresses = instruction.operands[0], self._addresses(instruction.operands[1])
        size_bytes = TYPES[kind].itemsize * (len(names) if isinstance(names, tuple) else 1)
        memory, threads = self._space(space, "load", addresses, size_bytes)
        self._write_elements(names, memory.load(addresses, size_bytes, threads).view(TYPES[kind]))

    def _load_byte(self, instruction):
        """No register is that narrow, so it is extended with zeros."""
        addresses = self._addresses(instruction.operands[1])
        memory, threads = self._space("global", "load", addresses, 1)
        self._write_elements(instruction.operands[0], memory.load_bytes(addresses, threads).astype("u2")[:, None])

    def _store(self, instruction, space, kind):
        addresses = self._addresses(instruction.operands[0])
        values = self._of_active(self._elements(instruction.operands[1], TYPES[kind]))
        memory, threads = self._space(space, "store", addresses, values.shape[1] * values.itemsize)
        memory.store(addresses, values.view("u2"), threads)

    def _sync_warp(self, instruction):
        if instruction.operands != (-1,):
            raise UnsupportedError("a barrier for part of a warp")
        self._shared.sync_warps(self._active[::WARP] // WARP)

    def _shuffle(self, instruction, mode):
        results, value, offset, bounds, members = instruction.operands
        if self._of_active((self._read(bounds, _U32) != WARP - 1) | (self._read(members, _S32) != -1)).any():
            raise UnsupportedError("a shuffle among part of a warp")
        own, offset = np.arange(self._count), self._read(offset, _U32) & WARP - 1
        lane = own & WARP - 1
        source = lane ^ offset if mode == "bfly" else lane + offset if mode == "down" else offset
        inside = source < WARP
        values = self._read(value, _U32)[np.where(inside, own - lane + source, own)]
        for name, result in zip(results.split("|"), (values, inside), strict=False):
            self._write(name, result)

    def _vote(self, instruction):
        result, choice, members = instruction.operands
        if self._of_active(self._read(members, _S32) != -1).any():
            raise UnsupportedError("a vote among part of a warp")
        self._write(result, np.repeat(self._read(choice, _PRED).reshape(-1, WARP).any(axis=1), WARP))

    def _fragment(self, operands, dtype):
        """[warp, lane and element]"""
        elements = self._of_active(self._elements(operands, _U32)).view(dtype)
        return elements.reshape(-1, WARP * elements.shape[1])

    def _write_fragment(self, names, elements):
        self._write_elements(names, np.ascontiguousarray(elements).reshape(len(self._active), -1).view("u4"))

    def _load_matrices(self, instruction, transposed):
        names, addresses = instruction.operands[0], self._addresses(instruction.operands[1])
        addresses, threads = (one.reshape(-1, WARP)[:, : 8 * len(names)].ravel() for one in (addresses, self._active))
        if self._profile:
            self._profile.shared_access(addresses, 16, threads)
        rows = self._shared.load(addresses, 16, threads).reshape(-1, 8, 8)
        pairs = matrices.distribute(rows, matrices.ldmatrix(transposed)).reshape(-1, len(names), WARP, 2)
        self._write_fragment(names, pairs.transpose(0, 2, 1, 3))

    def _multiply(self, instruction, places, adder):
        result, *operands = instruction.operands
        fragments = list(map(self._fragment, operands, ("f2", "f2", "f4")))
        given = (fragment.take(own, 1) for fragment, own in zip(fragments, places, strict=True))
        fragments[2][:, places[2]] = tensor_core.multiply_add(*given, adder)
        self._write_fragment(result, fragments[2])

    def _m8n8k4(self, instruction, a_layout, b_layout):
        self._multiply(instruction, matrices.m8n8k4_places(a_layout, b_layout), tensor_core.VOLTA)

    def _mma(self, instruction, depth):
        self._multiply(instruction, matrices.mma_places(int(depth)), tensor_core.TURING)

    def _wmma(self, instruction, a_layout, b_layout):
        """It runs on any architecture, so it gets the less accurate adder."""
        self._multiply(instruction, matrices.wmma_places(a_layout, b_layout), tensor_core.VOLTA)

    def _wmma_places(self, address, stride, item_bytes, table, layout):
        """Each element's address and thread. An illegal pointer or stride compiles without a word, so it is checked."""
        starts = self._addresses(address).reshape(-1, WARP)
        stride_bytes = item_bytes * self._read(stride, _U32)[self._active].reshape(-1, WARP).astype("i8")
        if (starts % 32).any() or (stride_bytes % 16).any():
            raise BadAccessError("WMMA needs a 32-byte aligned pointer, and a stride that is a multiple of 16 bytes")
        if np.ptp(starts, axis=1).any() or np.ptp(stride_bytes, axis=1).any():
            raise KernelError("the lanes of a warp give WMMA different matrices")
        line, at = table if layout == "row" else table[::-1]
        addresses = starts[..., None] + line * stride_bytes[..., None] + at * item_bytes
        return addresses.ravel(), np.repeat(self._active, line.shape[1])

    def _wmma_load(self, instruction, side, layout):
        addresses, threads = self._wmma_places(*instruction.operands[1:], 2, matrices.wmma(side, layout), layout)
        self._write_fragment(instruction.operands[0], self._shared.load(addresses, 2, threads))

    def _wmma_store(self, instruction):
        address, names, stride = instruction.operands
        addresses, threads = self._wmma_places(address, stride, 4, matrices.wmma("c"), "row")
        self._shared.store(addresses, self._fragment(names, "f4").reshape(-1, 1).view("u2"), threads)


_METHODS = {name.removeprefix("_"): method for name, method in vars(Threads).items()}


@functools.cache
def _least_bytes(register):
    """A narrower value is extended to this."""
    return 8 if register.startswith("%rd") else 4 if re.match(r"%r\d", register) else 1


def _whole_warps(mask):
    lanes = mask.reshape(-1, WARP)
    return bool((lanes.all(axis=1) == lanes.any(axis=1)).all())


def _join(groups, at, mask):
    if np.count_nonzero(mask):
        groups[at] = groups[at] | mask if at in groups else mask
