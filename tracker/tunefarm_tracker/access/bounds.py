"""Bounds every field of every request. A field's type gives it a tight bound, and the tables here widen a few."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from tunefarm.core.errors import InputError
from tunefarm.wire.channel import MAX_MESSAGE_BYTES
from tunefarm.wire.limits import admitted_target, admitted_workload
from tunefarm.wire.messages import MAX_JSON, MAX_SAMPLES

JsonField = tuple[Callable[[str], object], str]
"""The function that reads and checks a field's JSON, and that JSON."""
_Check = Callable[[Any, list[JsonField]], None]

_LENGTH, _ITEMS, _MAGNITUDE = 1024, 64, 2**31 - 1
_LARGE_MESSAGE = 1 << 20
_ROWS = 1 << 23

_LENGTHS = {
    "workload_json": MAX_JSON,
    "target_json": 1 << 16,
    "choices": MAX_MESSAGE_BYTES,
    "Chunk.content": MAX_MESSAGE_BYTES,
    "Bundle.files": MAX_MESSAGE_BYTES,
    "Line.text": MAX_JSON,
    # An agent's own words are cut short where they are stored, since a refusal would end the agent.
    **dict.fromkeys(("Report.failure", "Report.busy", "Report.fault", "Measurement.message"), _LARGE_MESSAGE),
}
_COUNTS = {
    "samples_us": MAX_SAMPLES,
    "Report.results": 256,
    "SubmitJobsRequest.jobs": 10_000,
    "ImportSchedulesRequest.lines": 1000,
    "ImportTrialsRequest.recordings": 10_000,
    "ImportTrialsRequest.template_recordings": 10_000,
    **dict.fromkeys(("outcomes", "latencies_us", "configs_json"), _ROWS),
}
_MAGNITUDES = {
    "OpenDashboardRequest.port": 65_535,
    "Page.size": 2**32 - 1,
    **dict.fromkeys(("RegisterRequest.memory_bytes", "SubmitJobRequest.seed", "Report.results"), 2**63 - 1),
}
_READERS: dict[str, Callable[[str], object]] = {"workload_json": admitted_workload, "target_json": admitted_target}
_CHECKED_AS_READ = ("samples_us", "outcomes", "latencies_us", "configs_json")
"""These lists are long, and `tunefarm.wire` checks each item as it converts it."""
_REQUEST_BYTES = dict.fromkeys(("SubmitJobsRequest", "SyncRequest"), 16 << 20)
"""These are lists of messages, which can take 50 times their size in memory."""


def parse(kind: Descriptor, content: bytes) -> Message:
    if len(content) > (limit := _REQUEST_BYTES.get(kind.name, MAX_MESSAGE_BYTES)):
        raise InputError(f"this request may have at most {limit >> 20} MiB; send less at a time")
    try:
        return _message_class(kind).FromString(content)
    except DecodeError:
        raise InputError(f"the request is not a {kind.full_name}; make it from the .proto files") from None


_message_class = functools.cache(GetMessageClass)


def check(request: Message) -> list[JsonField]:
    """Raises if a field is out of bounds. Reading JSON may take a while, so that is returned for `check_json`."""
    found: list[JsonField] = []
    _check_message(request, found)
    return found


def check_json(fields: Iterable[JsonField]) -> None:
    for read, text in fields:
        read(text)


def _check_message(message: Message, found: list[JsonField]) -> None:
    for field, value in message.ListFields():
        _check_of(field)(value, found)


@functools.cache
def _check_of(field: FieldDescriptor) -> _Check:
    if not _is_repeated(field):
        return _check_of_item(field, field)
    name, most = field.name, _bound(_COUNTS, field, _ITEMS)
    entry = field.message_type if field.message_type and field.message_type.GetOptions().map_entry else None
    check_key = _check_of_item(entry.fields_by_name["key"], field) if entry else None
    check_item = _check_of_item(entry.fields_by_name["value"] if entry else field, field)
    skips_items = name in _CHECKED_AS_READ

    def check_items(items: Any, found: list[JsonField]) -> None:
        if len(items) > most:
            raise InputError(f"{name} has {len(items):,} items; send at most {most:,}")
        if check_key:
            for key in items:
                check_key(key, found)
                check_item(items[key], found)
        elif not skips_items:
            for item in items:
                check_item(item, found)

    return check_items


def _is_repeated(field: FieldDescriptor) -> bool:
    """Asks the value, since protobuf's releases disagree on how a descriptor says it."""
    value = getattr(_message_class(field.containing_type)(), field.name)
    return not isinstance(value, Message | str | bytes | int | float)


def _check_of_item(part: FieldDescriptor, field: FieldDescriptor) -> _Check:
    """`part` is the field itself or, for a map, its key or its value."""
    name, read = field.name, _READERS.get(field.name)
    longest = _LENGTH if part.name == "key" else _bound(_LENGTHS, field, _LENGTH)
    largest, unit = _bound(_MAGNITUDES, field, _MAGNITUDE), "bytes" if part.type == part.TYPE_BYTES else "characters"

    def check_length(text: Any, found: list[JsonField]) -> None:
        if len(text) > longest:
            raise InputError(f"{name} has {len(text):,} {unit}; send at most {longest:,}")
        if read:
            found.append((read, text))

    def check_finite(number: float, _: list[JsonField]) -> None:
        if not math.isfinite(number):
            raise InputError(f"{name} is {number}; give a finite number")

    def check_magnitude(number: int, _: list[JsonField]) -> None:
        if abs(number) > largest:
            raise InputError(f"{name} is {number}; give a number whose magnitude is at most {largest:,}")

    checks: dict[int, _Check] = {
        part.CPPTYPE_MESSAGE: _check_message,
        part.CPPTYPE_STRING: check_length,
        part.CPPTYPE_DOUBLE: check_finite,
        part.CPPTYPE_FLOAT: check_finite,
    }
    return checks.get(part.cpp_type, check_magnitude)


def _bound(table: dict[str, int], field: FieldDescriptor, usual: int) -> int:
    """A table names one message's field, or the fields of that name in all."""
    return table.get(".".join(field.full_name.split(".")[-2:]), table.get(field.name, usual))
