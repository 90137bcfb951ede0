"""How a GPU's kernels are verified and timed."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace

from tunefarm.core.errors import TunefarmError
from tunefarm.core.ranges import Sizes
from tunefarm.core.schedule import Binary
from tunefarm.core.target import WARM
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.core.workload import Workload
from tunefarm.runtime.cuda.driver import OUT_OF_MEMORY, STICKY, CudaError, driver
from tunefarm.runtime.cuda.gpu import Gpu
from tunefarm.runtime.cuda.program import Allocation, Program
from tunefarm_agent.bench import Bench, Setup, Within
from tunefarm_agent.gpu.monitor import BaselineTracker
from tunefarm_agent.gpu.session import Enqueue, GpuSession
from tunefarm_agent.ranges import RangeBench
from tunefarm_agent.timing import FINAL_ROUND_S, Race, Sampler, Timer, restoring
from tunefarm_agent.verifying.custom import verifier_for
from tunefarm_agent.verifying.fixed import GUARD_BYTES, Guarded, workspace

Library = tuple[str, Sampler]
"""A library's name, and its own way of computing the workload."""


class _DeviceBuffer:
    """A copy of a guarded host buffer on the GPU, with its guard bands."""

    def __init__(self, gpu: Gpu, buffer: Guarded) -> None:
        self.buffer, self._allocation = buffer, Allocation(gpu, buffer.whole.nbytes)
        self.address = self._allocation.address + buffer.start
        self.upload()

    def upload(self) -> None:
        self._allocation.upload(self.buffer.whole)

    def download(self) -> None:
        self._allocation.download(self.buffer.whole)


class _Program:
    """A loaded cubin, with its packed constant. A probe has no workload."""

    def __init__(
        self, session: GpuSession, binary: Binary, addresses: Sequence[int], workload: Workload | None
    ) -> None:
        program = Program(session.gpu, binary, workload.arguments if workload else ())
        program.fill_symbols(addresses, session.stream)
        self.launch, self.packed = program.launch, dict[int, _DeviceBuffer]()
        if binary.entrypoint.packing and workload and (constant := workload.constant_place) is not None:
            self.packed[constant] = _DeviceBuffer(session.gpu, Guarded(binary.entrypoint.packing.packed_bytes))
            program.pack(addresses[constant], self.packed[constant].address, session.stream)


class _Loaded:
    def __init__(
        self, session: GpuSession, program: _Program, binary: Binary, addresses: Sequence[int], sizes: Sizes = ()
    ) -> None:
        self.own = [
            _DeviceBuffer(session.gpu, workspace(binary.entrypoint.workspace_at(sizes))),
            *program.packed.values(),
        ]
        own = [program.packed[place].address if place in program.packed else one for place, one in enumerate(addresses)]
        self.enqueue: Enqueue = functools.partial(program.launch, [*own, *sizes, self.own[0].address], session.stream)


class GpuBench:
    """Runs one workload's kernels in this process, whose context may not survive them."""

    def __init__(
        self,
        workload: Workload,
        timer: Timer,
        session: GpuSession,
        timing: str = WARM,
        guard_bytes: int = GUARD_BYTES,
        within: Within | None = None,
    ) -> None:
        """With no guard bands, every buffer ends where its allocation does, which is what a sanitizer checks."""
        self._baseline_tracker = BaselineTracker()
        self.workload, self._timer, self._session, self._timing = workload, timer, session, timing
        self._within = within or Within(verifier_for(workload, 0, guard_bytes))
        self._verifier = self._within.verifier
        self._mirrors = [_DeviceBuffer(session.gpu, buffer) for buffer in self._verifier.buffers]
        self._addresses = [
            mirror.address if one.value is None else one.bits
            for mirror, one in zip(self._mirrors, workload.arguments, strict=True)
        ]

    def measure(
        self, binary: Binary, baseline: Binary | None = None, best_ratio: float | None = None, share: float = 1.0
    ) -> Measurement:
        try:
            return self._measure(binary, baseline, best_ratio, share)
        except CudaError as error:
            return _outcome_of(error)

    def failure(self, binary: Binary) -> Measurement | None:
        try:
            return Measurement(Outcome.WRONG_RESULT, message=fault) if (fault := self.check(binary)) else None
        except CudaError as error:
            return _outcome_of(error)

    def time(self, binary: Binary, baseline: Binary | None, best_ratio: float | None, share: float) -> Measurement:
        try:
            return self._time(self._load(binary), baseline, best_ratio, share)
        except CudaError as error:
            return _outcome_of(error)

    def check(self, binary: Binary) -> str | None:
        """Returns what is wrong with a kernel's result, or None."""
        kernel = self._load(binary)
        return self._fault(kernel.enqueue, kernel.own)

    def race(
        self,
        binaries: Sequence[Binary],
        *probes: Binary,
        library: Library | None = None,
        seconds: float = FINAL_ROUND_S,
        with_library: bool = True,
    ) -> Race:
        """Times verified kernels in turns, with the probes and a library, which is cuBLAS unless one is given."""
        session, monitor = self._session, self._session.monitor
        kernels = list(map(self._load, binaries))
        for probe, addresses in zip(probes, ([], self._addresses), strict=False):  # The peak's, and then the memory's.
            kernels.append(_Loaded(session, _Program(session, probe, addresses, None), probe, addresses))
        samplers = [self._sampler(kernel.enqueue) for kernel in kernels]
        if library := library or (self._cublas() if with_library else None):
            samplers.append(monitor.unthrottled(library[1]))
        monitor.require_exclusive()
        results = self._timer.race(samplers, seconds)
        monitor.require_exclusive()
        conditions = monitor.take_conditions()
        results = [replace(result, message=conditions) for result in results]
        library_result = (results[-1], library[0]) if library else (None, "")
        return Race(results[: len(binaries)], results[len(binaries) : len(kernels)], *library_result)

    def _measure(self, binary: Binary, baseline: Binary | None, best_ratio: float | None, share: float) -> Measurement:
        kernel = self._load(binary)
        if fault := self._verifier.learn_from(
            baseline, lambda default: self._run((own := self._load(default)).enqueue, own.own)
        ):
            return Measurement(Outcome.WRONG_RESULT, message=fault)
        if fault := self._fault(kernel.enqueue, kernel.own):
            return Measurement(Outcome.WRONG_RESULT, message=fault)
        result = self._time(kernel, baseline, best_ratio, share)
        if fault := self._fault(kernel.enqueue, kernel.own):
            return Measurement(Outcome.WRONG_RESULT, message=f"when called again, {fault}")
        return result

    def _time(self, kernel: _Loaded, baseline: Binary | None, best_ratio: float | None, share: float) -> Measurement:
        session, beside = self._session, self._load(baseline) if baseline else None
        samplers = self._sampler(kernel.enqueue), self._sampler(beside.enqueue) if beside else None
        result = self._timer.measure(*samplers, best_ratio, share)
        session.monitor.require_exclusive(suspect=self._baseline_tracker.has_slowed(result.baseline_us))
        self._baseline_tracker.note(result.baseline_us)
        return replace(result, message=session.monitor.take_conditions())

    def _load(self, binary: Binary) -> _Loaded:
        program = self._within.program(binary, lambda: _Program(self._session, binary, self._addresses, self.workload))
        return _Loaded(self._session, program, binary, self._addresses, self._within.sizes)

    def _sampler(self, enqueue: Enqueue) -> Sampler:
        sampler = self._session.monitor.unthrottled(self._session.sampler(enqueue, self._timing))
        return restoring(sampler, self._restore, self.workload)

    def _restore(self) -> None:
        self._verifier.restore()
        for place in self._verifier.written:
            self._mirrors[place].upload()

    def _run(self, enqueue: Enqueue, own: Sequence[_DeviceBuffer]) -> str | None:
        self._restore()
        enqueue()
        driver().call("cuStreamSynchronize", self._session.stream)
        for mirror in (*self._mirrors, *own):
            mirror.download()
        return None if all(one.buffer.intact() for one in own) else "it wrote outside its workspace"

    def _fault(self, enqueue: Enqueue, own: Sequence[_DeviceBuffer] = ()) -> str | None:
        return self._run(enqueue, own) or self._verifier.fault()

    def _cublas(self) -> Library | None:
        """Offers cuBLAS only if it can be timed and its result is right, so that a ratio to it means something."""
        cublas = self._session.cublas
        if not (cublas and (call := cublas.bind(self.workload, self._addresses))):
            return None
        sampler = self._session.sampler(call, self._timing)
        try:
            if not (fault := self._fault(call)):
                sampler(1)  # It may yet refuse to be captured in a graph.
                return cublas.name, sampler
        except TunefarmError as error:
            driver().call("cuStreamSynchronize", self._session.stream)  # It raises if the context is dead.
            fault = str(error)
        logging.getLogger(__name__).warning("cuBLAS is no baseline for %s: %s", self.workload, fault)
        return None


def _outcome_of(error: CudaError) -> Measurement:
    if error.code == OUT_OF_MEMORY:
        raise error
    return Measurement(Outcome.CRASHED if error.code in STICKY else Outcome.LAUNCH_ERROR, message=str(error))


_session_on = functools.cache(GpuSession)


def range_bench(workload: Workload, timer: Timer, session: GpuSession, timing: str) -> RangeBench:
    def sized(within: Within) -> GpuBench:
        return GpuBench(within.verifier.workload, timer, session, timing, within=within)

    return RangeBench(workload, sized, offset=0, accelerator=True)


def bench_on(workload: Workload, timer: Timer, setup: Setup) -> Bench | RangeBench:
    session = _session_on(setup.ordinal, setup.if_busy)
    bench = (range_bench if workload.ranges else GpuBench)(workload, timer, session, setup.timing)
    session.monitor.survey()
    return bench
