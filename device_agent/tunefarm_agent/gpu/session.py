"""A GPU's stream and events, and the two ways of timing calls on them: with L2 warm, and with L2 flushed."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_void_p

from tunefarm.core.target import FLUSHED
from tunefarm.runtime.cuda.driver import driver
from tunefarm.runtime.cuda.gpu import numbered_gpu
from tunefarm.runtime.cuda.program import Allocation
from tunefarm_agent.gpu.cublas import Cublas, find_cublas
from tunefarm_agent.gpu.monitor import IfBusy, Monitor
from tunefarm_agent.gpu.nvml import Nvml
from tunefarm_agent.timing import Sampler

Enqueue = Callable[[], None]
MAX_IN_A_GRAPH = 128
_MAX_FLUSHED_CALLS = 16  # A flush may take far longer than the kernel, whose time sets the number that is asked for.
_FLUSHED_L2S = 2  # L2 does not evict strictly in order of age, so its own size would leave some lines.
_THIS_THREAD_ONLY = 1
_LONG_SAMPLE_US = 20_000


class GpuSession:
    """The GPU's context stays current in this thread."""

    def __init__(self, ordinal: int, if_busy: IfBusy = IfBusy.AUTO) -> None:
        self.gpu = numbered_gpu(ordinal)
        self.gpu.__enter__()
        self.stream: int = driver().get(c_void_p, "cuStreamCreate", 0)
        self.events: list[int] = [driver().get(c_void_p, "cuEventCreate", 0) for _ in range(2)]
        self.monitor = Monitor(Nvml(self.gpu.bus_id, self.gpu.id), if_busy)

    @functools.cached_property
    def cublas(self) -> Cublas | None:
        return find_cublas(self.gpu, self.stream)

    def sampler(self, enqueue: Enqueue, timing: str) -> Sampler:
        return self._flushed(enqueue) if timing == FLUSHED else _GraphTimer(self, enqueue).sample

    def _flushed(self, enqueue: Enqueue) -> Sampler:
        """Times calls that each follow a flush, and takes away the time of as many flushes alone.

        Events around a single call would add microseconds of their own. Both graphs also pay alike for writing the
        flush's dirty lines back.
        """
        flush, alone = self._flush

        def flush_and_call() -> None:
            flush()
            enqueue()

        both = _GraphTimer(self, flush_and_call)

        def sample(repeats: int) -> float:
            calls = min(repeats, _MAX_FLUSHED_CALLS)
            return both.sample(calls) - alone.sample(calls)

        return sample

    @functools.cached_property
    def _flush(self) -> tuple[Enqueue, "_GraphTimer"]:
        size_bytes = _FLUSHED_L2S * self.gpu.l2_bytes
        buffer = Allocation(self.gpu, size_bytes)

        def flush() -> None:
            driver().call("cuMemsetD8Async", buffer.address, 1, size_bytes, self.stream)

        return flush, _GraphTimer(self, flush)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Garbage may hold a GPU's memory, and to free that during a capture would end the capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class _GraphTimer:
    """Times calls as a replayed graph, since launching one from the host takes as long as a small kernel runs."""

    def __init__(self, session: GpuSession, enqueue: Enqueue) -> None:
        self._session, self._enqueue, self._latest_us = session, enqueue, 0.0
        self._graphs: dict[int, int] = {}

    def sample(self, repeats: int) -> float:
        cuda, stream, (start, end) = driver(), self._session.stream, self._session.events
        calls = min(repeats, MAX_IN_A_GRAPH)
        graph, replays = self._graphs.get(calls) or self._capture(calls), max(1, repeats // calls)
        if self._latest_us * calls < _LONG_SAMPLE_US:
            cuda.call("cuGraphLaunch", graph, stream)  # While this runs, the host queues the rest.
        cuda.call("cuEventRecord", start, stream)
        for _ in range(replays):
            cuda.call("cuGraphLaunch", graph, stream)
        cuda.call("cuEventRecord", end, stream)
        cuda.call("cuEventSynchronize", end)
        self._latest_us = 1e3 * float(cuda.get(c_float, "cuEventElapsedTime", start, end)) / (calls * replays)
        return self._latest_us

    @_without_collection()
    def _capture(self, calls: int) -> int:
        cuda, stream = driver(), self._session.stream
        cuda.call("cuStreamBeginCapture", stream, _THIS_THREAD_ONLY)
        try:
            for _ in range(calls):
                self._enqueue()
        finally:
            recording = c_void_p()
            cuda.call("cuStreamEndCapture", stream, byref(recording))
        self._graphs[calls] = cuda.get(c_void_p, "cuGraphInstantiateWithFlags", recording, 0)
        cuda.call("cuGraphDestroy", recording)
        self._session.gpu.release_with(self, "cuGraphExecDestroy", self._graphs[calls])
        return self._graphs[calls]
