"""The CUDA driver's functions over the PTX interpreter. Device memory is host memory, and `card` makes up the times.

It refuses what a real driver refuses: a call with no context, a cubin for another GPU, shared memory that was not
opted in to, more memory than is free, what would break a capture, and everything after a sticky error.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import math
import threading
import traceback
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

from tests.gpu.ptx.machine import launch
from tests.gpu.ptx.memory import BadAccessError, KernelError
from tests.gpu.ptx.parser import parse, target_sm
from tests.gpu.stand_in.devices import Devices, Refusal, put
from tests.gpu.stand_in.ptx_store import ptx_of
from tunefarm.core.gpus import cubin_runs
from tunefarm.runtime.cuda.driver import SIGNATURES

_ERRORS = {
    2: b"CUDA_ERROR_OUT_OF_MEMORY",
    400: b"CUDA_ERROR_INVALID_HANDLE",
    801: b"CUDA_ERROR_NOT_SUPPORTED",
    900: b"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
    901: b"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
}
_NEED_NO_CONTEXT = ("cuInit", "cuGetErrorName", "cuDevice", "cuCtx")
_NOT_WHILE_CAPTURING = ("cuMem", "cuModuleLoad", "cuStreamSynchronize", "cuEventSynchronize")


class Driver(Devices):
    errors = Devices.errors | _ERRORS

    def __init__(self):
        super().__init__()
        self.memory, self.objects, self.launches, self.handles = {}, {}, [], itertools.count(4096)
        self.sticky, self.capture, self.own = 0, None, threading.local()
        self.free_bytes, self.waiting, self.has_pools = math.inf, None, True
        self.entered = collections.Counter()

    def enter(self, name, *arguments):
        self.entered[name] += 1
        try:
            if not name.startswith(_NEED_NO_CONTEXT):
                if code := self.sticky or (201 if not self.contexts else 0):
                    return code
                if self.capture is not None and name.startswith(_NOT_WHILE_CAPTURING) and "Async" not in name:
                    self.capture.broken = True
                    return 900
            getattr(self, name)(*arguments)
        except Refusal as refusal:
            return refusal.args[0]
        except Exception:  # noqa: BLE001 - ctypes would swallow it, and return success
            traceback.print_exc()
            return 999
        return 0

    @property
    def contexts(self):
        return vars(self.own).setdefault("contexts", [])

    def submit(self, stream, work):
        """Work is done at once, unless it is captured or the streams are held."""
        if self.capture is not None and stream == self.capture.stream:
            self.capture.work.append(work)
        elif self.waiting is not None:
            self.waiting[_stream_key(stream)].append(work)
        else:
            work()

    @contextlib.contextmanager
    def streams_held(self):
        """As on a busy GPU, nothing runs until the block ends. Then the streams take turns, one step at a time."""
        self.waiting = waiting = collections.defaultdict(collections.deque)
        try:
            yield
        finally:
            self.waiting = None
        while any(waiting.values()):
            for queue in filter(None, waiting.values()):
                queue.popleft()()

    def cuCtxGetCurrent(self, out):
        current = self.contexts[-1] if self.contexts else False
        handles = (handle for handle, one in list(self.objects.items()) if getattr(one, "gpu", None) is current)
        put(out, c_void_p, next(handles, None))

    def make(self, out, **fields):
        handle = next(self.handles)
        self.objects[handle] = SimpleNamespace(**fields)
        put(out, c_void_p, handle)

    def span(self, address, size):
        if not any(start <= address and address + size <= start + array.nbytes for start, array in self.memory.items()):
            raise Refusal(1)
        return address

    def cuModuleLoadData(self, out, image):
        if (ptx := ptx_of(image)) is None:
            raise Refusal(200)
        if not cubin_runs(target_sm(ptx), self.contexts[-1]["sm"]):
            raise Refusal(209)
        self.make(out, owner=self.contexts[-1], entries=parse(ptx))

    def cuModuleGetFunction(self, out, module, name):
        if name.decode() not in self.objects[module].entries:
            raise Refusal(500)
        self.make(out, module=module, entry=self.objects[module].entries[name.decode()], most_shared_bytes=48 << 10)

    def cuModuleGetGlobal(self, out, size, module, name):
        array = next(iter(self.objects[module].entries.values())).constants.get(name.decode())
        if array is None:
            raise Refusal(500)
        self.memory[array.ctypes.data] = array
        put(out, c_uint64, array.ctypes.data)
        put(size, c_size_t, array.nbytes)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute != 8 or value > self.contexts[-1]["shared_bytes_per_block"]:
            raise Refusal(1)
        self.objects[function].most_shared_bytes = value

    def cuLaunchKernel(self, handle, *words):
        (shared_bytes, stream, parameters, _), function = words[6:], self.objects[handle]
        if shared_bytes > function.most_shared_bytes or function.module not in self.objects:
            raise Refusal(1)
        if self.objects[function.module].owner is not self.contexts[-1]:
            raise Refusal(400)
        pointers = (c_void_p * len(function.entry.parameters)).from_address(parameters)
        addresses = [c_uint64.from_address(pointer).value for pointer in pointers]
        if self.capture is None:
            sm = self.contexts[-1]["sm"]
            self.launches.append(SimpleNamespace(stream=stream or 0, addresses=addresses, sm=sm, grid=words[:3]))
        self.submit(stream, functools.partial(self.execute, function, words[:3], words[3:6], shared_bytes, addresses))

    def execute(self, function, grid, block, shared_bytes, addresses):
        try:
            if function.module not in self.objects:
                raise KernelError("its cubin has been unloaded")
            launch(function.entry, grid, block, shared_bytes, addresses, list(self.memory.values()))
        except KernelError as error:  # As on a GPU, it is a later call that fails.
            self.sticky = 700 if isinstance(error, BadAccessError) else 719

    def allocate(self, size):
        room = np.full(size + 258, 0xEE, np.uint8)
        array = room[-room.ctypes.data % 256 :][: size + size % 2]
        self.memory[array.ctypes.data] = array
        return array

    def cuMemAlloc(self, out, size):
        if size > self.free_bytes:
            raise Refusal(2)
        put(out, c_uint64, self.allocate(size).ctypes.data)

    def cuMemFree(self, address):
        del self.memory[address]

    def cuMemAllocAsync(self, out, size, _):
        if not self.has_pools:  # As on a vGPU.
            raise Refusal(801)
        self.cuMemAlloc(out, size)

    def cuMemFreeAsync(self, address, stream):
        if self.capture is None:  # What a capture allocates stays the graph's.
            self.submit(stream, functools.partial(self.cuMemFree, address))

    def cuMemcpyHtoD(self, address, source, size):
        ctypes.memmove(self.span(address, size), source, size)

    def cuMemcpyDtoH(self, destination, address, size):
        ctypes.memmove(destination, self.span(address, size), size)

    def cuMemcpyHtoDAsync(self, address, source, size, stream):
        self.submit(stream, functools.partial(ctypes.memmove, self.span(address, size), source, size))

    def cuMemsetD8Async(self, address, value, size, stream):
        self.submit(stream, functools.partial(ctypes.memset, self.span(address, size), value, size))

    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        places = self.span(destination, size), self.span(source, size)
        self.submit(stream, functools.partial(ctypes.memmove, *places, size))

    def cuStreamCreate(self, out, _):
        self.make(out)

    cuEventCreate = cuStreamCreate

    def cuStreamSynchronize(self, handle):
        assert (handle or 0) <= 2 or handle in self.objects
        while self.waiting and (queue := self.waiting[_stream_key(handle)]):
            queue.popleft()()

    cuEventSynchronize = cuStreamSynchronize

    def cuModuleUnload(self, handle):
        del self.objects[handle]

    cuGraphDestroy = cuGraphExecDestroy = cuModuleUnload

    def cuStreamBeginCapture(self, stream, _):
        if not stream:
            raise Refusal(900)
        self.capture = SimpleNamespace(stream=stream, work=[], broken=False)

    def cuStreamIsCapturing(self, stream, out):
        put(out, c_int, self.capture is not None and self.capture.stream == stream)

    def cuStreamEndCapture(self, _, out):
        capture, self.capture = self.capture, None
        if capture.broken:
            raise Refusal(901)
        self.make(out, work=capture.work)

    def cuGraphInstantiateWithFlags(self, out, graph, _):
        self.make(out, work=self.objects[graph].work)

    def cuGraphLaunch(self, graph, _):
        """The agent only times its graphs, so they are not run. `streams.Graph` runs a user's."""
        assert graph in self.objects

    def cuEventRecord(self, event, _):
        assert event in self.objects

    def cuEventElapsedTime(self, out, start, end):
        assert start in self.objects and end in self.objects


def _stream_key(handle):
    """2 names another stream in each thread."""
    return (2, threading.get_ident()) if handle == 2 else handle or 1


DRIVER = Driver()


@functools.cache
def _callback(name):
    kinds = (c_void_p, c_void_p) if name == "cuModuleLoadData" else SIGNATURES[name]
    return ctypes.CFUNCTYPE(c_int, *kinds)(functools.partial(DRIVER.enter, name))


def address_of(name):
    return ctypes.cast(_callback(name), c_void_p).value
