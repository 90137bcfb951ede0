"""The Python interface to a farm."""

import contextlib
import secrets
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Self, TypedDict, Unpack

from tunefarm.client.jobs import Job, Progress
from tunefarm.client.networks import NetworkTuning
from tunefarm.client.session import Session
from tunefarm.client.window import Start
from tunefarm.core.backends import CPU
from tunefarm.core.budget import Budget
from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import CacheMissError, TunefarmError
from tunefarm.core.explanation import Explanation
from tunefarm.core.network import ModelExport, Network, NetworkInfo
from tunefarm.core.ranges import RangeUse
from tunefarm.core.reports import DeviceInfo, JobInfo, ScheduleInfo
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.writing import ExportedKernel, StrPath, write_export
from tunefarm.runtime.cuda.gpu import visible_gpus
from tunefarm.runtime.host import cpu_target
from tunefarm.runtime.kernel import Kernel
from tunefarm.runtime.loader import Variant
from tunefarm.runtime.sizing import built_for
from tunefarm.wire import messages
from tunefarm_api.v1 import cache_pb2, common_pb2, fleet_pb2, jobs_pb2
from tunefarm_api.v1.cache_pb2_grpc import CacheStub
from tunefarm_api.v1.fleet_pb2_grpc import FleetStub
from tunefarm_api.v1.jobs_pb2_grpc import JobsStub

_BUILD_S = 90.0
_CHECK_S = 0.1  # For each job of many, which the tracker checks before it takes any.


class JobOptions(TypedDict, total=False):
    target: str | None
    trials: int | None
    seconds: float | None
    seed: int | None
    run_timeout: float | None
    priority: int
    remeasure: bool


class Farm:
    """A connection to a farm, from `connect`."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def submit(self, workload: Workload, **options: Unpack[JobOptions]) -> Job:
        """Starts a job, which goes on after this connection closes."""
        return self._prepare(workload, _budget(**options), options.get("target"))()

    def tune(self, workload: Workload, *, progress: Progress | None = None, **options: Unpack[JobOptions]) -> JobInfo:
        """Submits and waits. A `KeyboardInterrupt` cancels the job, and its finished trials are kept."""
        return self._tune(workload, _budget(**options), options.get("target"), progress)

    def _tune(
        self, workload: Workload, budget: Budget, target: str | None, progress: Progress | None = None
    ) -> JobInfo:
        request = _job_request(workload, budget, target)
        self._send_data(workload)
        try:
            return self._submit(request).wait(progress=progress)
        except TunefarmError:
            raise
        except BaseException as error:
            # Repeating the request finds the job even if the interrupt came before its id did.
            with contextlib.suppress(TunefarmError):
                info = self._submit(request).cancel()
                if progress and isinstance(error, KeyboardInterrupt):
                    progress(info)
            raise

    def tune_network(
        self, network: Network, *, progress: Progress | None = None, **options: Unpack[JobOptions]
    ) -> NetworkInfo:
        """Tunes a model's workloads on one budget, which goes where it saves the model most time."""
        budget, asked, cached = _budget(**options), options.get("target"), dict[Workload, ScheduleInfo]()
        for workload in network.workloads:
            with contextlib.suppress(CacheMissError):
                cached[workload] = self.query(workload, target=asked, exact=True)
                asked = cached[workload].target

        def prepare(workload: Workload, share: Budget, settled: str | None) -> Start:
            return self._prepare(workload, share, settled or asked)

        return NetworkTuning(network, cached, prepare, progress).run(budget)

    def _submit_all(self, jobs: Iterable[tuple[Workload, Budget, str | None]]) -> list[JobInfo]:
        """Starts a job for each workload, budget and target, or none at all."""
        request = jobs_pb2.SubmitJobsRequest()
        for workload, budget, target in jobs:
            request.jobs.append(_job_request(workload, budget, target))
            self._send_data(workload)
        response = self._session.call(JobsStub, "SubmitJobs", request, _BUILD_S + _CHECK_S * len(request.jobs))
        return list(map(messages.read_job, response.items))

    def _cancel_all(self, everyone: bool) -> list[str]:
        return list(self._session.call(JobsStub, "CancelJobs", jobs_pb2.CancelJobsRequest(everyone=everyone)).ids)

    def job(self, job_id: str) -> Job:
        request = jobs_pb2.GetJobRequest(id=messages.plain("the job id", job_id))
        return Job(self._session, messages.read_job(self._session.call(JobsStub, "GetJob", request)))

    def jobs(self) -> list[JobInfo]:
        """Lists the farm's jobs, newest first."""
        return list(map(messages.read_job, self._session.pages(JobsStub, "ListJobs", jobs_pb2.ListJobsRequest())))

    def devices(self) -> list[DeviceInfo]:
        pages = self._session.pages(FleetStub, "ListDevices", fleet_pb2.ListDevicesRequest())
        return list(map(messages.read_device, pages))

    def cache(self) -> list[ScheduleInfo]:
        pages = self._session.pages(CacheStub, "ListEntries", cache_pb2.ListEntriesRequest())
        return sorted(map(messages.read_schedule, pages), key=lambda entry: (entry.workload, entry.target))

    def query(self, workload: Workload, *, target: str | None = None, exact: bool = False) -> ScheduleInfo:
        """Returns the best known schedule. With `exact`, any but this very workload's raises `CacheMissError`."""
        ranges = RangeUse.NEVER if exact else RangeUse.ALLOWED
        return messages.read_schedule(self._query(workload, target, exact, with_kernel=False, ranges=ranges).schedule)

    def explain(self, workload: Workload, *, target: str | None = None, source: bool = False) -> Explanation:
        """Says why the schedule that `query` gives is as fast as it is, and what to try next."""
        request = _query_request(workload, target, False, source)
        return messages.read_explanation(self._session.call(CacheStub, "Explain", request, _BUILD_S))

    def load(self, workload: Workload, *, target: str | None = None, allow_unverified: bool = False) -> Kernel:
        """Returns the tuned kernel, ready to call on this host."""
        response = self._query(workload, target, not allow_unverified, with_kernel=True, own=_own_gpu(target))
        return Kernel(workload, [_variant(response)])

    def _load_range(self, workload: Workload, target: str) -> Kernel:
        """Returns the kernel of the widest tuned range that holds the workload, for all of that range."""
        response = self._query(workload, target, True, with_kernel=True, own=_own_gpu(target), ranges=RangeUse.ONLY)
        variant = _variant(response)
        return Kernel(built_for(workload, variant.binary), [variant])

    def _relatives(self, workload: Workload, target: str) -> list[Workload]:
        """Lists what is tuned at other batch sizes, rows, queries or keys."""
        request = cache_pb2.ListRelativesRequest(query=_query_request(workload, target, True, False, _own_gpu(target)))
        try:
            return list(map(messages.read_workload, self._session.pages(CacheStub, "ListRelatives", request)))
        except CacheMissError:  # No such device has joined.
            return []

    def export(
        self,
        workload: Workload | Network,
        folder: StrPath,
        *,
        target: str | list[str] | None = None,
        allow_unverified: bool = False,
        compare: bool = True,
    ) -> list[ScheduleInfo]:
        """Writes files that work without tunefarm, for one target or several. An earlier export there is added to.

        A network from `read_onnx` also gives a model for ONNX Runtime, for the first target. With `compare`, it has
        only the kernels that are faster than ONNX Runtime's own.
        """
        return self._export(workload, folder, target, allow_unverified, compare)[0]

    def _export(
        self,
        asked: Workload | Network,
        folder: StrPath,
        target: str | list[str] | None,
        allow_unverified: bool,
        compare: bool,
    ) -> tuple[list[ScheduleInfo], ModelExport | None]:
        workloads = list(asked.workloads) if isinstance(asked, Network) else [asked]
        by_target = [
            {one: self._exported(one, str(name or ""), allow_unverified) for one in workloads}
            for name in ([target] if isinstance(target, str) or not target else target)
        ]
        kernels = {(one.workload, one.schedule.target): one for own in by_target for one in own.values()}
        schedules = write_export(folder, list(kernels.values()), as_library=isinstance(asked, Network))
        if not (isinstance(asked, Network) and asked.source and workloads):
            return schedules, None
        from tunefarm.formats.onnx_export.writing import write_model

        return schedules, write_model(Path(folder), asked.source, by_target[0], compare)

    def _exported(self, workload: Workload, target: str | None, allow_unverified: bool) -> ExportedKernel:
        response = self._query(workload, target, not allow_unverified, with_kernel=True)
        variant = _variant(response)
        built, schedule = built_for(workload, variant.binary), variant.schedule
        if schedule.match == "range":  # The whole range is exported.
            schedule = self.query(built, target=schedule.target, exact=True)
        return ExportedKernel(built, schedule, variant.binary, response.source, response.compiler)

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_data(self, workload: Workload) -> None:
        for digest, content in workload.chunks.items() if isinstance(workload, CustomKernel) else ():
            if not self._session.call(JobsStub, "PutChunk", common_pb2.Chunk(sha256=digest)).stored:
                self._session.call(JobsStub, "PutChunk", common_pb2.Chunk(sha256=digest, content=content), _BUILD_S)

    def _prepare(self, workload: Workload, budget: Budget, target: str | None) -> Start:
        request = _job_request(workload, budget, target)

        def start() -> Job:
            self._send_data(workload)
            return self._submit(request)

        return start

    def _submit(self, request: jobs_pb2.SubmitJobRequest) -> Job:
        return Job(self._session, messages.read_job(self._session.call(JobsStub, "SubmitJob", request)))

    def _query(
        self,
        workload: Workload,
        target: str | None,
        exact: bool,
        with_kernel: bool,
        own: str = "",
        ranges: RangeUse = RangeUse.ALLOWED,
    ) -> cache_pb2.QueryResponse:
        request = _query_request(workload, target, exact, with_kernel, own)
        request.ranges = ranges
        response: cache_pb2.QueryResponse = self._session.call(
            CacheStub, "Query", request, _BUILD_S if with_kernel else 0
        )
        for warning in response.warnings:
            warnings.warn(warning, stacklevel=3)
        return response


def connect(address: str | None = None, *, token: str | None = None) -> Farm:
    """Connects to the tracker at `host:port`, else to the one in TUNEFARM_TRACKER, else to an embedded farm."""
    return Farm(Session(address, token))


def _variant(response: cache_pb2.QueryResponse) -> Variant:
    return Variant(messages.read_binary(response.kernel), messages.read_schedule(response.schedule))


def _query_request(
    workload: Workload, target: str | None, exact: bool, with_kernel: bool, own: str = ""
) -> cache_pb2.QueryRequest:
    request = cache_pb2.QueryRequest(
        workload_json=messages.write_workload(workload),
        target=messages.plain("the target", target),
        exact=exact,
        with_kernel=with_kernel,
        ranges=RangeUse.ALLOWED,
    )
    with contextlib.suppress(TunefarmError):  # A host that runs no kernels can still ask about others.
        request.own_target = own or cpu_target().name
    return request


def _own_gpu(target: str | None) -> str:
    with contextlib.suppress(TunefarmError):
        if isinstance(target, str) and target and target.lower() not in CPU.device_classes:
            return next((gpu.target.name for gpu in visible_gpus() if gpu.target.answers_to(target)), "")
    return ""


def _budget(
    *,
    target: str | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    run_timeout: float | None = None,
    priority: int = 0,
    remeasure: bool = False,
) -> Budget:
    return Budget(trials, seconds, seed, run_timeout, priority, bool(remeasure))


def _job_request(workload: Workload, budget: Budget, target: str | None) -> jobs_pb2.SubmitJobRequest:
    return jobs_pb2.SubmitJobRequest(
        request_id=secrets.token_hex(16),
        workload_json=messages.write_workload(workload),
        target=messages.plain("the target", target),
        **vars(budget),
    )
