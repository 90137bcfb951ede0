"""Converts models and recordings to protobuf messages and back. What arrives is checked here."""

import functools
import json
from collections.abc import Iterator
from dataclasses import fields

from tunefarm.core.choices import Choices
from tunefarm.core.errors import InputError
from tunefarm.core.recording import Recorded, Recording, Row, TemplateRecording
from tunefarm.core.reports import ModelInfo, ModelReport, Quality
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.wire.messages import read_config, read_target, read_workload, write_target, write_workload
from tunefarm_api.v1 import models_pb2

_QUALITIES = ("held_out", "incumbent", "analytic", "batch")
_PLAIN = [field.name for field in fields(ModelInfo) if field.name not in ("id", "report")]
_OUTCOMES = {outcome.value: outcome for outcome in Outcome if outcome is not Outcome.LOST}
_MAX_TEMPLATE_ROWS = 100_000


def write_model(info: ModelInfo) -> models_pb2.Model:
    message = models_pb2.Model(
        id=info.id,
        features=info.report.features,
        min_speedup=info.report.min_speedup,
        **{name: getattr(info, name) for name in _PLAIN},
    )
    message.predicted_us.extend(info.report.predicted_us)
    message.measured_us.extend(info.report.measured_us)
    for name in _QUALITIES:
        if quality := getattr(info.report, name):
            getattr(message, name).CopyFrom(models_pb2.Quality(**vars(quality)))
    return message


def read_model(message: models_pb2.Model) -> ModelInfo:
    def quality(name: str) -> Quality | None:
        one = getattr(message, name)
        return Quality(one.trials, one.pairs_in_order, one.first_choice) if one.trials else None

    features = dict(sorted(message.features.items(), key=lambda pair: -pair[1]))
    report = ModelReport(
        features=features,
        predicted_us=tuple(message.predicted_us),
        measured_us=tuple(message.measured_us),
        min_speedup=message.min_speedup or None,
        **{name: quality(name) for name in _QUALITIES},
    )
    number = message.id if message.HasField("id") else None
    return ModelInfo(id=number, report=report, **{name: getattr(message, name) for name in _PLAIN})


def write_recording(recording: Recording) -> models_pb2.Recording:
    rows = sorted(recording.rows, key=lambda row: tuple(row.config.values()))  # The order of its choices.
    return models_pb2.Recording(
        workload_json=write_workload(recording.workload),
        device=recording.device,
        choices=recording.choices,
        outcomes=[row.result.outcome for row in rows],
        latencies_us=[row.result.latency_us or 0 for row in rows],
    )


def read_recording(message: models_pb2.Recording) -> Recording:
    workload, choices = read_workload(message.workload_json), Choices.from_bytes(message.choices)
    if not (isinstance(workload, Recorded) and 0 < len(message.device) <= 255 and message.device.isprintable()):
        raise InputError("a recording needs a recorded workload, and a device's name in plain text")
    if not len(set(choices.rows)) == len(choices.rows) == len(message.outcomes) == len(message.latencies_us):
        raise InputError("a recording needs distinct schedules, with an outcome and a latency for each")
    results = _read_results(message)
    configs = (
        {name: own[at] for (name, own), at in zip(choices.values.items(), row, strict=True)} for row in choices.rows
    )
    return Recording(workload, message.device, tuple(map(Row, range(len(choices.rows)), configs, results)))


def write_template_recording(recording: TemplateRecording) -> models_pb2.TemplateRecording:
    return models_pb2.TemplateRecording(
        workload_json=write_workload(recording.workload),
        target_json=write_target(recording.target),
        template=recording.template,
        version=recording.version,
        configs_json=[json.dumps(row.config) for row in recording.rows],
        outcomes=[row.result.outcome for row in recording.rows],
        latencies_us=[row.result.latency_us or 0 for row in recording.rows],
    )


def read_template_recording(message: models_pb2.TemplateRecording) -> TemplateRecording:
    workload, target = read_workload(message.workload_json), read_target(message.target_json)
    if workload.custom or workload.recorded or not target.kind.accelerator:
        raise InputError("a report of gpu-check holds only built-in workloads on a GPU")
    if not 0 < len(message.configs_json) == len(message.outcomes) == len(message.latencies_us) <= _MAX_TEMPLATE_ROWS:
        raise InputError(f"a workload needs 1 to {_MAX_TEMPLATE_ROWS:,} schedules, each with an outcome and a latency")
    rows = map(Row, range(len(message.outcomes)), map(read_config, message.configs_json), _read_results(message))
    return TemplateRecording(workload, target, message.template, message.version, tuple(rows))


def _read_results(message: models_pb2.Recording | models_pb2.TemplateRecording) -> Iterator[Measurement]:
    if unknown := set(message.outcomes) - _OUTCOMES.keys():
        raise InputError(f"unknown outcome {min(unknown)[:40]!r}; upgrade the tracker")
    return (
        Measurement(_OUTCOMES[outcome], (latency_us,) if latency_us else ())
        for outcome, latency_us in zip(message.outcomes, message.latencies_us, strict=True)
    )


def read_replayed(target: Target, choices: bytes) -> Problem:
    """Returns the problem that a replay device answers."""
    _check_choices(choices)
    return Problem(Recorded(*map(target.properties.get, ("kernel", "shape"), ("", ""))), target, choices=choices)


@functools.lru_cache(maxsize=8)
def _check_choices(choices: bytes) -> None:
    """Checks a list of configs once, since many devices may replay one recording."""
    Choices.from_bytes(choices)
