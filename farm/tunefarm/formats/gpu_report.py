"""The file that `gpu-check` writes and `import` reads. It names no host, user or card's UUID."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.recording import Row, TemplateRecording
from tunefarm.core.schedule import Config
from tunefarm.core.target import Target
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.core.workload import Workload
from tunefarm.formats.text import parse_json

OK, FAILED, SKIPPED = "ok", "failed", "skipped"
_FORMAT_KEY, _FORMAT = "gpu_check_format", 1


@dataclass(frozen=True)
class Finding:
    name: str
    status: str
    detail: str
    config: Config | None = None
    """The schedule, if the finding is about one."""


@dataclass(frozen=True)
class Trial:
    config: Config
    outcome: Outcome
    latency_us: float | None


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One workload's search and final round. A field that `ScheduleInfo` also has means the same."""

    workload: Workload
    template: str
    template_version: int
    timing: str
    config: Config
    latency_us: float
    default_latency_us: float
    library: str | None
    library_latency_us: float | None
    peak_gflops: float
    conditions: str | None
    trials: Sequence[Trial]

    def to_data(self) -> dict[str, Any]:
        named = {"workload": str(self.workload), "spec": self.workload.to_spec()}
        return {**named, **vars(self), **named, "trials": list(map(asdict, self.trials))}


@dataclass
class Report:
    target: Target
    versions: dict[str, str | None]
    finished: bool = False
    findings: list[Finding] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)

    @property
    def faults(self) -> int:
        return sum(one.status == FAILED for one in self.findings)

    def add(self, result: Finding | Timing) -> None:
        if isinstance(result, Finding):
            self.findings.append(result)
        else:
            self.timings.append(result)

    def to_json(self) -> str:
        data = {
            _FORMAT_KEY: _FORMAT,
            "finished": self.finished,
            "faults": self.faults,
            "target": self.target.to_spec(),
            "versions": self.versions,
            "findings": list(map(asdict, self.findings)),
            "timings": [one.to_data() for one in self.timings],
        }
        return json.dumps(data, indent=1)


def write_report(path: Path, report: Report) -> None:
    """Replaces the file in one step."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file; name one with -o, such as gpu-check.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(f"{report.to_json()}\n")
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}); name another file with -o") from None


def is_report(text: str) -> bool:
    return bool(re.match(r"\s*[{/]", text)) and f'"{_FORMAT_KEY}"' in text


def read_report_trials(path: Path, text: str) -> list[TemplateRecording]:
    data = parse_json(path, text)
    if not (isinstance(data, dict) and isinstance(data.get(_FORMAT_KEY), int)):
        raise InputError(f"{path}: a program has changed its numbers or its layout; import it as gpu-check wrote it")
    if data[_FORMAT_KEY] != _FORMAT:
        raise InputError(f"{path} is in a later format of gpu-check; upgrade tunefarm here")
    try:
        target = Target(data["target"]["backend"], dict(data["target"]["properties"]))
        recordings = [_recording(timing, target) for timing in data["timings"]]
        faults, slowed = int(data["faults"]), [one["conditions"] for one in data["timings"] if one["conditions"]]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged report of gpu-check ({error!r:.80}); copy it again") from None
    if not recordings:
        raise InputError(
            f"{path} holds no timings; run `tunefarm gpu-check` to its end, without --verify-only, "
            "and on a busy GPU with --if-busy time"
        )
    if faults:
        warnings.warn(f"{path}: the check found faults ({faults}), which its findings list", stacklevel=2)
    if slowed:
        warnings.warn(f"{path}: {len(slowed)} of {len(recordings)} workloads were {slowed[0]!s:.200}", stacklevel=2)
    return recordings


def _recording(timing: Mapping[str, Any], target: Target) -> TemplateRecording:
    rows = []
    for number, trial in enumerate(timing["trials"]):
        samples_us = () if trial["latency_us"] is None else (float(trial["latency_us"]),)
        rows.append(Row(number, dict(trial["config"]), Measurement(Outcome(trial["outcome"]), samples_us)))
    template, version = timing["template"], timing["template_version"]
    if not (isinstance(template, str) and template.isprintable() and type(version) is int and 0 <= version < 2**31):
        raise ValueError("a template needs a name and a version")
    return TemplateRecording(workload_from_spec(timing["spec"]), target, template, version, tuple(rows))
