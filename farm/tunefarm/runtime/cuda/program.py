"""The memory and the programs that live on a GPU."""

import contextlib
import ctypes
import itertools
import struct
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from ctypes import c_size_t, c_uint, c_uint64, c_void_p

from tunefarm.core.dispatch import Dispatch, Formula
from tunefarm.core.schedule import Binary, Launch
from tunefarm.core.workload import Argument, Array
from tunefarm.runtime.cuda.driver import NOT_SUPPORTED, CudaError, driver
from tunefarm.runtime.cuda.gpu import Gpu

_MAX_DYNAMIC_SHARED_BYTES = 8


class Allocation:
    """Its methods, as those of `Program`, need the GPU's context to be current."""

    def __init__(self, gpu: Gpu, size_bytes: int) -> None:
        self.address: int = driver().get(c_uint64, "cuMemAlloc", max(1, size_bytes))
        gpu.release_with(self, "cuMemFree", self.address)

    def upload(self, array: Array) -> None:
        driver().call("cuMemcpyHtoD", self.address, array.ctypes.data, array.nbytes)

    def download(self, array: Array) -> None:
        driver().call("cuMemcpyDtoH", array.ctypes.data, self.address, array.nbytes)


class StreamAllocation:
    """Memory for the work that is queued on one stream while this object lives. In a capture it is the graph's."""

    def __init__(self, gpu: Gpu, size_bytes: int, stream: int) -> None:
        try:
            self.address: int = driver().get(c_uint64, "cuMemAllocAsync", max(1, size_bytes), stream)
            free = _free_in_order
        except CudaError as error:
            if error.code != NOT_SUPPORTED:  # A vGPU may have no memory pools.
                raise
            self.address, free = driver().get(c_uint64, "cuMemAlloc", max(1, size_bytes)), _wait_and_free
        weakref.finalize(self, free, gpu, self.address, stream).atexit = False


def _free_in_order(gpu: Gpu, address: int, stream: int) -> None:
    with contextlib.suppress(CudaError), gpu:
        driver().call("cuMemFreeAsync", address, stream)


def _wait_and_free(gpu: Gpu, address: int, stream: int) -> None:
    with contextlib.suppress(CudaError), gpu:
        driver().call("cuStreamSynchronize", stream)
        driver().call("cuMemFree", address)


class Program:
    """A loaded cubin, with the launches that make one call."""

    def __init__(self, gpu: Gpu, binary: Binary, arguments: Sequence[Argument] = ()) -> None:
        module = driver().get(c_void_p, "cuModuleLoadData", binary.content)
        gpu.release_with(self, "cuModuleUnload", module)
        self._module, packing = module, binary.entrypoint.packing
        steps = list(map(self._prepare, binary.entrypoint.steps))
        self._launches: _Launches | _Variants = _Launches(steps)
        if dispatch := binary.entrypoint.dispatch:
            named = {step.symbol: own for step, own in zip(binary.entrypoint.steps, steps, strict=True)}
            self._launches = _Variants(dispatch, named, len(arguments))
        self._packing = _Launches([self._prepare(packing.launch)] if packing and packing.launch else [])
        self._zeroed = [(place, one.size_bytes) for place, one in enumerate(arguments) if one.zeroed]
        self._symbols = [
            (place, self._symbol(one), one.size_bytes) for place, one in enumerate(arguments) if one.symbol
        ]
        self._unpassed = {place for place, one in enumerate(arguments) if not one.passed}

    def fill_symbols(self, addresses: Sequence[int], stream: int) -> None:
        """Queues the copies to constant memory, which must come before a call."""
        for place, symbol, size_bytes in self._symbols:
            driver().call("cuMemcpyDtoDAsync", symbol, addresses[place], size_bytes, stream)

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        """Queues one call, given the arguments' addresses or scalars' bits, any sizes, and the workspace's address."""
        for place, size_bytes in self._zeroed:
            driver().call("cuMemsetD8Async", addresses[place], 0, size_bytes, stream)
        if self._unpassed:
            addresses = [one for place, one in enumerate(addresses) if place not in self._unpassed]
        self._launches.queue(addresses, stream)

    def queue_packing(self, constant: int, packed: int, stream: int) -> None:
        self._packing.queue((constant, packed), stream)

    def pack(self, constant: int, packed: int, stream: int) -> None:
        """Waits until it is done."""
        self.queue_packing(constant, packed, stream)
        driver().call("cuStreamSynchronize", stream)

    def _symbol(self, argument: Argument) -> int:
        size = c_size_t()
        try:
            address = driver().get(
                c_uint64, "cuModuleGetGlobal", ctypes.byref(size), self._module, argument.name.encode()
            )
        except CudaError as error:
            raise CudaError(f"the source has no constant named {argument.name} ({error})", error.code) from None
        if size.value < argument.size_bytes:
            raise CudaError(f"the constant {argument.name} has {size.value} bytes, and its data {argument.size_bytes}")
        return int(address)

    def _prepare(self, step: Launch) -> tuple[int, ...]:
        function = driver().get(c_void_p, "cuModuleGetFunction", self._module, step.symbol.encode())
        if step.shared_bytes:
            driver().call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, step.shared_bytes)
        return function, *step.grid, *step.block, step.shared_bytes


class _Launches:
    """Kernels that run one after another on the same parameters."""

    def __init__(self, launches: Sequence[tuple[int, ...]]) -> None:
        self._launches, self._launch = launches, driver().unchecked("cuLaunchKernel")
        self._idle: defaultdict[int, list[_Prepared]] = defaultdict(list)

    def queue(self, words: Sequence[int], stream: int, blocks: Sequence[int] = ()) -> None:
        """The driver reads the parameters while other threads run, so each call takes a buffer for itself.

        `blocks` has each launch's, where that follows from a range. One that has none is left out.
        """
        idle = self._idle[len(words)]
        try:
            prepared = idle.pop()
        except IndexError:
            prepared = _Prepared(self._launches, len(words))
        prepared.write(prepared.buffer, 0, stream, *words)
        calls = prepared.calls
        if blocks:
            calls = list(itertools.compress(calls, blocks))
            for grid, count in zip(prepared.grids, blocks, strict=True):
                grid.value = count
        for arguments in calls:
            if code := self._launch(*arguments):
                raise driver().error("cuLaunchKernel", code)
        idle.append(prepared)


class _Variants:
    """A range's launches. The sizes follow the arguments among a call's parameters."""

    def __init__(self, dispatch: Dispatch, steps: Mapping[str, tuple[int, ...]], arguments: int) -> None:
        self._variant_for, self._sizes = dispatch.variant_for, slice(arguments, arguments + len(dispatch.sizes))
        self._workspace_place = arguments + dispatch.parameters
        self._variants: list[tuple[_Launches, list[Formula]]] = [
            (_Launches([steps[one.launch] for one in own.grids]), [dispatch.formula(one.blocks) for one in own.grids])
            for own in dispatch.variants
        ]

    def queue(self, words: Sequence[int], stream: int) -> None:
        launches, formulas = self._variants[self._variant_for(sizes := words[self._sizes])]
        if len(words) == self._workspace_place:  # A variant may take a workspace, and need none at these sizes.
            words = [*words, 0]
        launches.queue(words, stream, [blocks(sizes) for blocks in formulas])


class _Prepared:
    """The arguments of each `cuLaunchKernel`, converted once. They read the stream and parameters from one buffer."""

    def __init__(self, launches: Sequence[tuple[int, ...]], count: int) -> None:
        self.buffer, self.write = (c_uint64 * (1 + count))(), struct.Struct(f"{1 + count}Q").pack_into
        first = ctypes.addressof(self.buffer) + 8
        stream, parameters = c_void_p.from_buffer(self.buffer), (c_void_p * count)(*range(first, first + 8 * count, 8))
        self.grids = [c_uint(blocks) for _, blocks, *_ in launches]
        self.calls = [
            (c_void_p.from_param(function), grid, *map(c_uint.from_param, rest), stream, ctypes.byref(parameters), None)
            for grid, (function, _, *rest) in zip(self.grids, launches, strict=True)
        ]
