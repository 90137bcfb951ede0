"""Writes a job's trials as a CSV recording, as T4 results or as a Kernel Tuner cache."""

import csv
import io
import json
import re
from collections.abc import Sequence

from tunefarm.core.errors import InputError
from tunefarm.core.reports import JobInfo, TrialInfo
from tunefarm.core.trial import Outcome
from tunefarm.formats.recordings.other_tuners import KERNEL_TUNER_FAILURES, T4_FAILURES

# A word that starts with no letter might be taken for a formula, a number or a date, and so might these.
_TAKEN_FOR_VALUES = re.compile(
    r"(?i)[^a-z]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W?\d+$"
)
_OWN_NAMES = {
    "csv": {"status", "time_ms", "origin", "device", "message"},
    "kernel-tuner": {"time", "times", "origin"},
    "t4": set(),
}


def write_trials(form: str, job: JobInfo, trials: Sequence[TrialInfo]) -> str:
    """Writes trials in the given format. A lost trial says nothing of its schedule, so it is left out."""
    usable = [trial for trial in trials if trial.outcome != Outcome.LOST]
    if clashes := _OWN_NAMES[form] & {name.lower() for trial in usable[:1] for name in trial.config}:
        raise InputError(f"this format keeps the name {min(clashes)} for its own use; use --format t4")
    return {"csv": _csv, "t4": _t4, "kernel-tuner": _kernel_tuner}[form](job, usable)


def _ms(latency_us: float | None) -> float | None:
    return latency_us and latency_us / 1e3


def _csv(_: JobInfo, trials: Sequence[TrialInfo]) -> str:
    def cell(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and _TAKEN_FOR_VALUES.match(value) else value

    rows = csv.writer(text := io.StringIO(), lineterminator="\n")
    names = list(trials[0].config) if trials else []
    rows.writerow(
        [
            *(name if name.isidentifier() else cell(name) for name in names),
            "status",
            "time_ms",
            "origin",
            "device",
            "message",
        ]
    )
    for one in trials:
        message = " ".join(one.message.split())
        rows.writerow(
            map(cell, [*map(one.config.get, names), one.outcome, _ms(one.latency_us), one.origin, one.device, message])
        )
    return text.getvalue()


def _failure(outcome: str, words: dict[str, Outcome]) -> str:
    """Returns the format's first word for the outcome, or for the nearest outcome that it has."""
    nearest = Outcome.COMPILE_ERROR if outcome == Outcome.COMPILE_TIMEOUT else Outcome.LAUNCH_ERROR
    return next(word for wanted in (outcome, nearest) for word, own in words.items() if own == wanted)


def _names(job: JobInfo) -> dict[str, object]:
    return {"device_name": job.target, "kernel_name": job.kernel, "problem_size": list(job.sizes) or [1]}


def _t4(job: JobInfo, trials: Sequence[TrialInfo]) -> str:
    results = [
        {
            "configuration": one.config,
            "times": {"runtimes": list(map(_ms, one.samples_us))},
            "invalidity": "correct" if one.latency_us else _failure(one.outcome, T4_FAILURES),
            "correctness": int(one.outcome == Outcome.OK),
            "measurements": [{"name": "time", "value": _ms(one.latency_us), "unit": "ms"}] if one.latency_us else [],
            "objectives": ["time"],
        }
        for one in trials
    ]
    metadata = {"timeunit": "milliseconds", "origins": sorted({one.origin for one in trials}), **_names(job)}
    return json.dumps({"schema_version": "1.0.0", "metadata": metadata, "results": results}, indent=1) + "\n"


def _kernel_tuner(job: JobInfo, trials: Sequence[TrialInfo]) -> str:
    """Kernel Tuner goes on with a cache by cutting its last two braces off, so they lie as it writes them."""
    names = list(trials[0].config) if trials else []
    values = {name: sorted({one.config[name] for one in trials}) for name in names}
    entries = []
    for one in trials:
        failure = None if one.latency_us else _failure(one.outcome, KERNEL_TUNER_FAILURES)
        times = (
            {"time": failure, "__error__": failure}
            if failure
            else {"time": _ms(one.latency_us), "times": list(map(_ms, one.samples_us))}
        )
        costs = dict.fromkeys(
            ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time"), 0
        )
        key = ",".join(str(one.config[name]) for name in names)
        entries.append(f"{json.dumps(key)}: {json.dumps({**one.config, **times, **costs, 'origin': one.origin})}")
    head = json.dumps({**_names(job), "tune_params_keys": names, "tune_params": values, "objective": "time"})
    return head[:-1] + ',\n"cache": {\n' + ",\n".join(entries) + "}\n}"
