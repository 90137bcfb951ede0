"""Converts between core values and protobuf messages. What arrives is checked here."""

import functools
import json
import sys
from dataclasses import asdict, fields
from typing import Any

from google.protobuf.message import Message

from tunefarm.core.dispatch import Dispatch
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.explanation import Explanation, Failures, KnobEffect, Occupancy, Roofline
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.reports import DeviceInfo, JobInfo, RangeInfo, ScheduleInfo, TokenInfo, TrialInfo
from tunefarm.core.schedule import Binary, Config, Entrypoint, Launch, Packing, Value
from tunefarm.core.target import Device, Target
from tunefarm.core.trial import AtSizes, Measurement, Outcome
from tunefarm.core.workload import Workload
from tunefarm_api.v1 import admin_pb2, cache_pb2, common_pb2, fleet_pb2, jobs_pb2

MAX_JSON = 12 << 20
_MAX_NAME = 255
_MAX_MESSAGE = 4000
MAX_SAMPLES = 10_000
_MAX_SIZES = 64
_OUTCOMES = frozenset(Outcome)


def read_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text) if len(text) <= MAX_JSON else None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"the {what} is not a JSON object of at most {MAX_JSON} characters")
    return value


def storable(text: str) -> str:
    """Replaces NUL, the one character that PostgreSQL cannot store."""
    return text.replace("\0", "\ufffd")


def plain(what: str, value: object) -> str:
    if not (value is None or (isinstance(value, str) and value.isprintable())):
        raise InputError(f"{what} is {value!r}; give it as plain text")
    return value or ""


def write_workload(workload: Workload) -> str:
    if not isinstance(workload, Workload):
        raise InputError(f"{workload!r} is not a workload; make one with tunefarm.matmul(), bmm() or einsum()")
    return json.dumps(workload.to_spec())


@functools.lru_cache(maxsize=16)
def read_workload(text: str) -> Workload:
    return workload_from_spec(read_object(text, "workload"))


def write_target(target: Target) -> str:
    return json.dumps(target.to_spec())


def read_target(text: str) -> Target:
    spec = read_object(text[: 1 << 16], "target")
    backend, properties = spec.get("backend"), spec.get("properties")
    plain = isinstance(properties, dict) and all(isinstance(value, str | int) for value in properties.values())
    if not (isinstance(backend, str) and plain):
        raise InputError("a target needs a backend, and properties that are text or whole numbers")
    return Target(backend, spec["properties"])


def read_config(text: str) -> Config:
    config = read_object(text[: 1 << 16], "schedule")
    if not all(isinstance(value, Value) for value in config.values()):
        raise InputError("a schedule's knobs must be numbers or text")
    if not all(isinstance(value, str) or abs(value) <= sys.float_info.max for value in config.values()):
        raise InputError("a schedule's knobs must be finite numbers")
    return config


def write_registration(device: Device) -> fleet_pb2.RegisterRequest:
    return fleet_pb2.RegisterRequest(
        id=device.id,
        host=device.host,
        target_json=write_target(device.target),
        cores=device.cores,
        memory_bytes=device.memory_bytes,
        driver=device.driver,
        takes_custom=device.takes_custom,
        flushes_l2=device.flushes_l2,
        takes_ranges=device.takes_ranges,
    )


def read_registration(request: fleet_pb2.RegisterRequest) -> Device:
    if not request.id or max(len(request.id), len(request.host)) > _MAX_NAME:
        raise InputError(f"a device needs an id, and its id and host name may have at most {_MAX_NAME} characters")
    if not (0 < request.cores < 2**31 and 0 < request.memory_bytes < 2**63):
        raise InputError("a device must report its cores and its memory")
    sizes, driver = (request.cores, request.memory_bytes), storable(request.driver[:_MAX_NAME])
    return Device(
        storable(request.id),
        storable(request.host),
        read_target(request.target_json),
        *sizes,
        driver,
        request.takes_custom,
        request.flushes_l2,
        request.takes_ranges,
    )


def write_binary(binary: Binary, into: common_pb2.Kernel | None = None) -> common_pb2.Kernel:
    """A message that is passed to another is copied, so a lease's kernels are written `into` their places."""
    kernel = common_pb2.Kernel() if into is None else into
    kernel.MergeFromString(_written(binary.entrypoint))
    kernel.binary, kernel.sha256 = binary.content, binary.digest
    return kernel


@functools.lru_cache(maxsize=256)
def _written(entrypoint: Entrypoint) -> bytes:
    fields = asdict(entrypoint)
    dispatch = json.dumps(data) if (data := fields.pop("dispatch")) else ""
    return common_pb2.Kernel(dispatch_json=dispatch, **fields).SerializeToString()


def _read_launch(step: common_pb2.Launch) -> Launch:
    return Launch(step.symbol, tuple(step.grid), tuple(step.block), step.shared_bytes)


def read_binary(kernel: common_pb2.Kernel) -> Binary:
    launch = _read_launch(kernel.packing.launch) if kernel.packing.HasField("launch") else None
    packing = Packing(kernel.packing.symbol, kernel.packing.packed_bytes, launch) if kernel.packing.symbol else None
    needs = kernel.workspace_bytes, tuple(kernel.requires), tuple(map(_read_launch, kernel.steps))
    dispatch = Dispatch.from_data(json.loads(kernel.dispatch_json)) if kernel.dispatch_json else None
    binary = Binary(Entrypoint(kernel.symbol, *needs, tuple(kernel.alignments), packing, dispatch), kernel.binary)
    if binary.digest != kernel.sha256:
        raise TunefarmError("a kernel's binary was damaged on its way here; try again")
    return binary


def write_measurement(measurement: Measurement) -> fleet_pb2.Measurement:
    return fleet_pb2.Measurement(
        outcome=measurement.outcome,
        samples_us=measurement.samples_us,
        message=measurement.message,
        yardstick_us=measurement.baseline_us,
        by_size=[
            fleet_pb2.Measurement.AtSizes(sizes=one.sizes, samples_us=one.samples_us, yardstick_us=one.baseline_us)
            for one in measurement.by_size
        ],
    )


def read_measurement(message: fleet_pb2.Measurement) -> Measurement:
    if message.outcome not in _OUTCOMES:
        raise InputError(f"unknown outcome {message.outcome[:40]!r}; upgrade the tracker")
    if len(message.by_size) > _MAX_SIZES or any(len(one.sizes) > _MAX_SIZES for one in message.by_size):
        raise InputError(f"a measurement may have at most {_MAX_SIZES} sizes")
    if any(len(one.samples_us) > MAX_SAMPLES for one in (message, *message.by_size)):  # type: ignore[attr-defined]
        raise InputError(f"a measurement may have at most {MAX_SAMPLES} samples")
    by_size = tuple(AtSizes(tuple(one.sizes), tuple(one.samples_us), _baseline_us(one)) for one in message.by_size)
    text = storable(message.message[:_MAX_MESSAGE])
    return Measurement(Outcome(message.outcome), tuple(message.samples_us), text, _baseline_us(message), by_size)


def _baseline_us(message: fleet_pb2.Measurement | fleet_pb2.Measurement.AtSizes) -> float | None:
    return message.yardstick_us if message.HasField("yardstick_us") else None


def write_schedule(info: ScheduleInfo) -> common_pb2.Schedule:
    plain = {field.name: getattr(info, field.name) for field in fields(info) if field.name not in ("config", "range")}
    whole = json.dumps(asdict(info.range)) if info.range else ""
    return common_pb2.Schedule(config_json=json.dumps(dict(info.config)), range_json=whole, **plain)


def read_schedule(message: common_pb2.Schedule) -> ScheduleInfo:
    whole = RangeInfo.from_data(json.loads(message.range_json or "null"))
    return ScheduleInfo(**_fields(message, ScheduleInfo, config=json.loads(message.config_json), range=whole))


def write_job(info: JobInfo) -> jobs_pb2.Job:
    plain = {field.name: getattr(info, field.name) for field in fields(info) if field.name not in ("job", "best")}
    return jobs_pb2.Job(id=info.job or "", best=write_schedule(info.best) if info.best else None, **plain)


def read_job(message: jobs_pb2.Job) -> JobInfo:
    best = read_schedule(message.best) if message.HasField("best") else None
    outcomes, target = dict(sorted(message.outcomes.items())), message.target or None
    return JobInfo(
        **_fields(
            message,
            JobInfo,
            job=message.id or None,
            best=best,
            outcomes=outcomes,
            target=target,
            sizes=tuple(message.sizes),
        )
    )


def write_trial(info: TrialInfo) -> jobs_pb2.Trial:
    plain = {field.name: getattr(info, field.name) for field in fields(info) if field.name != "config"}
    return jobs_pb2.Trial(config_json=json.dumps(dict(info.config)), **plain)


def read_trial(message: jobs_pb2.Trial) -> TrialInfo:
    config = json.loads(message.config_json)
    return TrialInfo(**_fields(message, TrialInfo, config=config, samples_us=tuple(message.samples_us)))


def write_explanation(facts: Explanation) -> cache_pb2.Explanation:
    return cache_pb2.Explanation(**{**asdict(facts), "schedule": write_schedule(facts.schedule)})


def read_explanation(message: cache_pb2.Explanation) -> Explanation:
    parts: dict[str, object] = {"schedule": read_schedule(message.schedule)}
    roofline = Roofline(**_fields(message.roofline, Roofline, beaten=tuple(message.roofline.beaten)))
    parts["roofline"] = roofline if message.HasField("roofline") else None
    parts["occupancy"] = Occupancy(**_fields(message.occupancy, Occupancy)) if message.HasField("occupancy") else None
    for name, kind in (("knobs", KnobEffect), ("failures", Failures)):
        parts[name] = [kind(**_fields(one, kind)) for one in getattr(message, name)]
    return Explanation(**_fields(message, Explanation, words=list(message.words), advice=list(message.advice), **parts))


def read_device(message: fleet_pb2.Device) -> DeviceInfo:
    return DeviceInfo(**_fields(message, DeviceInfo))


def read_token(message: admin_pb2.Token) -> TokenInfo:
    return TokenInfo(**_fields(message, TokenInfo))


def _fields(message: Message, kind: type, **converted: object) -> dict[str, Any]:
    """Reads a dataclass's fields from the message's fields of the same names, with None for the unset."""

    def value(name: str) -> object:
        unset = message.DESCRIPTOR.fields_by_name[name].has_presence and not message.HasField(name)
        return None if unset else getattr(message, name)

    return {
        field.name: converted[field.name] if field.name in converted else value(field.name) for field in fields(kind)
    }
