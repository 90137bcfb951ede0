"""The check's stages, in order. This process makes no context, so it never keeps its children off the GPU."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.sizes import positive_float, positive_int
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import Outcome
from tunefarm.core.workload import Workload
from tunefarm.formats.gpu_report import FAILED, OK, SKIPPED, Finding, Report, Timing, write_report
from tunefarm.gpu_check.cases import timed_workloads, verified_workloads
from tunefarm.gpu_check.runner import ChildFailedError, Runner
from tunefarm.gpu_check.sampling import find_cases, sample_schedules
from tunefarm.gpu_check.searching import Search
from tunefarm.gpu_check.verifying import sanitize, verify
from tunefarm.gpu_check.versions import find_versions
from tunefarm.runtime.cuda.gpu import numbered_gpu
from tunefarm_agent.gpu.monitor import BusyError, IfBusy
from tunefarm_agent.verifying.fixed import GUARD_BYTES

_SAMPLES_OF_A_CASE = 2
_FRAMEWORK_LIMIT_S = 300.0
_FINAL_ROUND_S = 5.0
_ONNX_CHECK = "ONNX Runtime", "onnx_runtime_fault", "an export on the CUDA provider agrees with its model"
_PYTORCH_CHECKS = {
    "the PyTorch backend": ("backend_fault", "a BERT layer agrees with eager PyTorch"),
    "CUDA graph capture": ("capture_fault", "a captured model agrees with eager PyTorch, and follows its weights"),
}


@dataclass(frozen=True)
class Options:
    device: int = 0
    samples: int | None = None
    """How many schedules to verify. By default, two for each workload, engine and sm."""
    trials: int = 128
    seconds: float = 400.0
    """The searches share what is left of this after verifying. Every default schedule is timed even so."""
    timed: Sequence[Workload] = ()
    """Workloads to time in the place of the usual ones."""
    verify_only: bool = False
    sanitizer: bool = True
    guard_bands: bool = True
    if_busy: IfBusy = IfBusy.AUTO

    def __post_init__(self) -> None:
        positive_int("--samples", 1 if self.samples is None else self.samples)
        positive_int("--trials", self.trials)
        positive_float("--seconds", self.seconds)


def check_gpu(options: Options, path: Path, show: Callable[[Finding | Timing], None]) -> Report:
    """Shows each result as it comes, and keeps the file up to date, so that a check that is cut short leaves one."""
    give_up, gpu = time.monotonic() + options.seconds, numbered_gpu(options.device)
    report = Report(gpu.target, find_versions(gpu))
    with contextlib.closing(
        Runner(options.device, options.if_busy, GUARD_BYTES if options.guard_bands else 0)
    ) as runner:
        write_report(path, report)
        try:
            for result in _stages(runner, options, report, give_up):
                report.add(result)
                write_report(path, report)
                show(result)
            report.finished = True
        except TunefarmError as error:
            report.add(Finding("the check", FAILED, f"it stopped: {error}"))
            raise
        finally:
            write_report(path, report)
    return report


def _stages(runner: Runner, options: Options, report: Report, give_up: float) -> Iterator[Finding | Timing]:
    gpu = report.target
    try:
        report.versions["cublas"] = runner.ask("cublas_version", _FRAMEWORK_LIMIT_S)
    except ChildFailedError as error:
        yield Finding("cuBLAS", FAILED, str(error))
    cases, refused = find_cases(verified_workloads(), gpu)
    yield from (Finding(name, SKIPPED, reason) for name, reason in refused.items())
    samples = sample_schedules(cases, options.samples or _SAMPLES_OF_A_CASE * len(cases))
    yield from verify(runner, samples, gpu)
    runner.close()  # The sanitizer needs the GPU, and PyTorch a process in which no other cuBLAS is loaded.
    if options.verify_only:
        return
    if options.sanitizer:
        yield from sanitize(options.device, samples, gpu)
    if reason := _skip_reason(runner, "ONNX Runtime", "onnx_runtime_skip_reason"):
        yield Finding(_ONNX_CHECK[0], SKIPPED, reason)
    else:
        yield _framework_finding(runner, *_ONNX_CHECK)
        runner.close()  # It brings a cuBLAS too.
    reason = _skip_reason(runner, "PyTorch", "pytorch_skip_reason")
    for name, (call, if_right) in _PYTORCH_CHECKS.items():
        yield Finding(name, SKIPPED, reason) if reason else _framework_finding(runner, name, call, if_right)
    workloads = options.timed or timed_workloads()
    for number, workload in enumerate(workloads):
        if not number or isinstance(workload, Attention) != isinstance(workloads[number - 1], Attention):
            runner.close()  # PyTorch and the baseline may each bring a cuBLAS.
        share_s = (give_up - time.monotonic()) / (len(workloads) - number) - _FINAL_ROUND_S
        yield from _time(runner, workload, gpu, options.trials, share_s, with_pytorch=not reason)


def _skip_reason(runner: Runner, framework: str, call: str) -> str | None:
    try:
        reason: str | None = runner.ask(call, _FRAMEWORK_LIMIT_S)
    except ChildFailedError as error:
        return f"{framework} does not start: {error}"
    return reason


def _framework_finding(runner: Runner, name: str, call: str, if_right: str) -> Finding:
    try:
        fault = runner.ask(call, _FRAMEWORK_LIMIT_S)
    except BusyError as error:
        return Finding(name, SKIPPED, str(error))
    except ChildFailedError as error:
        fault = str(error)
    return Finding(name, FAILED, fault) if fault else Finding(name, OK, if_right)


def _time(
    runner: Runner, workload: Workload, gpu: Target, trials: int, seconds: float, with_pytorch: bool
) -> Iterator[Finding | Timing]:
    try:
        search = Search(runner, Problem(workload, gpu))
    except InputError as error:
        yield Finding(f"timing {workload}", SKIPPED, str(error))
        return
    try:
        search.run(trials, time.monotonic() + seconds)
        yield from _final_round(search, workload, with_pytorch and isinstance(workload, Attention))
    except (BusyError, ChildFailedError) as error:
        yield Finding(f"timing {workload}", SKIPPED if isinstance(error, BusyError) else FAILED, str(error))
    for config, result in search.failures():
        if result.outcome is not Outcome.INVALID:
            yield Finding(str(workload), FAILED, f"{result.outcome}: {result.message[:400]}", config)


def _final_round(search: Search, workload: Workload, with_pytorch: bool) -> Iterator[Finding | Timing]:
    """A round that fails with PyTorch in it, and passes without, is no fault of ours."""
    try:
        yield search.final_round(with_pytorch)
    except ChildFailedError as error:
        if not with_pytorch:
            raise
        yield search.final_round(with_pytorch=False)
        yield Finding(f"PyTorch beside {workload}", SKIPPED, str(error))
