"""One GPU: what it is, its primary context, and the memory and programs that live there."""

import contextlib
import ctypes
import functools
import uuid
import weakref
from collections.abc import Sequence
from ctypes import c_char, c_int, c_size_t, c_uint64, c_void_p

from tunefarm.core.gpus import Limits, gpu_target
from tunefarm.core.schedule import Binary, Launch
from tunefarm.core.workload import Argument, Array
from tunefarm.runtime.cuda.driver import CudaError, driver

_MAJOR, _MINOR, _SM_COUNT = 75, 76, 16
_LIMIT_ATTRIBUTES = (81, 97, 39, 106)  # In the order of the fields of Limits.
_MAX_DYNAMIC_SHARED_BYTES = 8


class Gpu:
    """Making one creates no context. `with gpu:` makes its primary context, which PyTorch and CuPy use too, current."""

    def __init__(self, ordinal: int) -> None:
        self._device = device = driver().get(c_int, "cuDeviceGet", ordinal)
        major, minor, sms, *limits = (
            driver().get(c_int, "cuDeviceGetAttribute", attribute, device)
            for attribute in (_MAJOR, _MINOR, _SM_COUNT, *_LIMIT_ATTRIBUTES)
        )
        name = driver().get(c_char * 256, "cuDeviceGetName", 256, device).value.decode(errors="replace")
        self.ordinal, self.sm = ordinal, 10 * major + minor
        self.target = gpu_target(name, self.sm, sms, Limits(*limits))
        self.id = f"GPU-{uuid.UUID(bytes=driver().get(c_char * 16, 'cuDeviceGetUuid', device).raw)}"
        self.bus_id: bytes = driver().get(c_char * 32, "cuDeviceGetPCIBusId", 32, device).value
        self.memory_bytes: int = driver().get(c_size_t, "cuDeviceTotalMem", device)

    @functools.cached_property
    def _context(self) -> int:
        return int(driver().get(c_void_p, "cuDevicePrimaryCtxRetain", self._device))

    def __enter__(self) -> None:
        driver().call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(CudaError):  # After a sticky error, which is then the one to report.
            driver().get(c_void_p, "cuCtxPopCurrent")

    def release_with(self, owner: object, function: str, handle: int) -> None:
        weakref.finalize(owner, self._release, function, handle).atexit = False

    def _release(self, function: str, handle: int) -> None:
        with contextlib.suppress(CudaError), self:
            driver().call(function, handle)


@functools.cache
def visible_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES lets through, in its order."""
    return [Gpu(ordinal) for ordinal in range(driver().get(c_int, "cuDeviceGetCount"))]


class Allocation:
    """Its methods, as those of `Program`, need the GPU's context to be current."""

    def __init__(self, gpu: Gpu, size_bytes: int) -> None:
        self.address: int = driver().get(c_uint64, "cuMemAlloc", max(1, size_bytes))
        gpu.release_with(self, "cuMemFree", self.address)

    def upload(self, array: Array) -> None:
        driver().call("cuMemcpyHtoD", self.address, array.ctypes.data, array.nbytes)

    def download(self, array: Array) -> None:
        driver().call("cuMemcpyDtoH", array.ctypes.data, self.address, array.nbytes)


class Program:
    """A loaded cubin, with the launches that make one call."""

    def __init__(self, gpu: Gpu, binary: Binary, arguments: Sequence[Argument] = ()) -> None:
        module = driver().get(c_void_p, "cuModuleLoadData", binary.content)
        gpu.release_with(self, "cuModuleUnload", module)
        self._module, packing = module, binary.entrypoint.packing
        self._launches = list(map(self._prepare, binary.entrypoint.steps))
        self._packing = [self._prepare(packing.launch)] if packing and packing.launch else []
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
        """Queues one call. The addresses are the arguments', or a scalar's bits, then the workspace's."""
        for place, size_bytes in self._zeroed:
            driver().call("cuMemsetD8Async", addresses[place], 0, size_bytes, stream)
        _queue(self._launches, [one for place, one in enumerate(addresses) if place not in self._unpassed], stream)

    def pack(self, constant: int, packed: int, stream: int) -> None:
        """Waits until it is done."""
        _queue(self._packing, (constant, packed), stream)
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


def _queue(launches: Sequence[tuple[int, ...]], words: Sequence[int], stream: int) -> None:
    values = (c_uint64 * len(words))(*words)
    first = ctypes.addressof(values)
    parameters = (c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
    for launch in launches:
        driver().call("cuLaunchKernel", *launch, stream, parameters, None)
