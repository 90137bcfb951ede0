"""Verifies sampled schedules on the GPU, plainly and under compute-sanitizer."""

import contextlib
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Binary, Build
from tunefarm.core.target import Target
from tunefarm.core.trial import Measurement, Outcome, setup_limit_s
from tunefarm.core.wording import knobs, summary
from tunefarm.core.workload import Workload
from tunefarm.formats.gpu_report import FAILED, OK, SKIPPED, Finding
from tunefarm.gpu_check.building import build_all
from tunefarm.gpu_check.protocol import write_binary
from tunefarm.gpu_check.runner import ChildFailedError, ChildHungError, Runner
from tunefarm.gpu_check.sampling import Sample, most_varied
from tunefarm_agent.gpu.monitor import IfBusy

_SANITIZED, _SANITIZER_S = 96, 100.0
_GRACE_S = 20.0  # A tool that is killed gives no summary, so a schedule that has begun may run over.
_SANITIZER_FAULT = re.compile(r"Invalid |Race reported|Error: |SUMMARY: [1-9]")


def verify(runner: Runner, samples: Sequence[Sample], gpu: Target) -> Iterator[Finding]:
    """Yields each schedule that fails, and a count for each kind of case."""
    kinds: dict[str, list[Sample]] = {}
    for sample in samples:
        kinds.setdefault(sample.case.kind, []).append(sample)
    for kind, own in sorted(kinds.items()):
        own.sort(key=lambda sample: str(sample.case.workload))  # The child keeps one workload's reference.
        counts: Counter[str] = Counter()
        for sample, build in zip(own, build_all(map(Sample.render, own), gpu), strict=True):
            status, detail = _verdict(runner, sample.case.workload, build)
            counts[status] += 1
            if status != OK:
                yield Finding(f"{sample.case.workload}, source for sm_{sample.case.sm}", status, detail, sample.config)
        if counts[OK]:
            yield Finding(kind, OK, f"{counts[OK]} of {len(own)} schedules are right")


def _verdict(runner: Runner, workload: Workload, build: Build | Measurement) -> tuple[str, str]:
    if isinstance(build, Measurement):
        return SKIPPED if build.outcome is Outcome.INVALID else FAILED, f"{build.outcome}: {summary(build.message)}"
    try:
        fault = _fault(runner, workload, build.binary, setup_limit_s(workload))
    except ChildFailedError as error:
        return FAILED, str(error)
    if fault:
        runner.close()  # The kernel may have damaged any of the child's memory.
    return (FAILED, fault) if fault else (OK, "")


def _fault(runner: Runner, workload: Workload, binary: Binary, limit_s: float) -> str | None:
    return runner.ask("verify", limit_s, workload=workload.to_spec(), binary=write_binary(binary)) or None


def sanitize(ordinal: int, samples: Sequence[Sample], gpu: Target) -> Iterator[Finding]:
    """Runs a few samples under each tool. With no guard bands, a buffer ends where the tool sees it end."""
    if not (program := shutil.which("compute-sanitizer")):
        yield Finding("compute-sanitizer", SKIPPED, "it is not on the PATH")
        return
    samples = most_varied(samples, _SANITIZED)
    builds = zip(samples, build_all(map(Sample.render, samples), gpu), strict=True)
    kernels = [(sample, build.binary) for sample, build in builds if isinstance(build, Build)]
    for tool in ("memcheck", "racecheck"):
        with contextlib.closing(Runner(ordinal, IfBusy.TIME, 0, [program, "--tool", tool])) as runner:
            yield Finding(f"compute-sanitizer's {tool}", *_sanitized(runner, kernels))


def _sanitized(runner: Runner, kernels: Sequence[tuple[Sample, Binary]]) -> tuple[str, str]:
    give_up, count, fault, place = time.monotonic() + _SANITIZER_S, 0, None, ""
    try:
        for sample, binary in kernels:
            if time.monotonic() > give_up:
                break
            place = f"{sample.case.workload} with {knobs(sample.config)}"
            fault = _fault(runner, sample.case.workload, binary, give_up + _GRACE_S - time.monotonic())
            if fault or any(map(_SANITIZER_FAULT.search, runner.output)):
                break
            count += 1
    except ChildHungError:
        pass  # The tools slow a kernel a hundredfold, so this is no fault.
    except ChildFailedError as error:
        fault = str(error)
    except TunefarmError as error:
        return SKIPPED, f"it does not start here: {error}"
    runner.finish()
    if any(re.search("=== .*not supported", line) for line in runner.output):
        return SKIPPED, "it does not support this GPU"
    reported = next((at for at, line in enumerate(runner.output) if _SANITIZER_FAULT.search(line)), None)
    if reported is not None:
        fault = " ".join(" ".join(runner.output[reported : reported + 4]).replace("=========", "").split())
    if fault:
        return FAILED, f"{fault} (at or before {place})"
    if not count:
        return SKIPPED, f"no schedule finished in {_SANITIZER_S:.0f} s"
    return OK, f"no fault in {count} of {len(kernels)} schedules"
