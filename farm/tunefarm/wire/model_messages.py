"""Converts models and recordings to protobuf messages and back. What arrives is checked here."""

import functools
from dataclasses import fields

from tunefarm.core.choices import Choices
from tunefarm.core.errors import InputError
from tunefarm.core.recording import Recorded, Recording, Row
from tunefarm.core.reports import ModelInfo, ModelReport, Quality
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.wire.messages import read_workload, write_workload
from tunefarm_api.v1 import models_pb2

_QUALITIES = ("held_out", "incumbent", "analytic", "batch")
_PLAIN = [field.name for field in fields(ModelInfo) if field.name not in ("id", "report")]
_OUTCOMES = {outcome.value: outcome for outcome in Outcome if outcome is not Outcome.LOST}


def write_model(info: ModelInfo) -> models_pb2.Model:
    message = models_pb2.Model(
        id=info.id, features=info.report.features, **{name: getattr(info, name) for name in _PLAIN}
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
    if unknown := set(message.outcomes) - _OUTCOMES.keys():
        raise InputError(f"unknown outcome {min(unknown)[:40]!r}; upgrade the tracker")
    results = (
        Measurement(_OUTCOMES[outcome], (latency_us,) if latency_us else ())
        for outcome, latency_us in zip(message.outcomes, message.latencies_us, strict=True)
    )
    configs = (
        {name: own[at] for (name, own), at in zip(choices.values.items(), row, strict=True)} for row in choices.rows
    )
    return Recording(workload, message.device, tuple(map(Row, range(len(choices.rows)), configs, results)))


def read_replayed(target: Target, choices: bytes) -> Problem:
    """Returns the problem that a replay device answers."""
    _check_choices(choices)
    return Problem(Recorded(*map(target.properties.get, ("kernel", "shape"), ("", ""))), target, choices=choices)


@functools.lru_cache(maxsize=8)
def _check_choices(choices: bytes) -> None:
    """Checks a list of configs once, since many devices may replay one recording."""
    Choices.from_bytes(choices)
