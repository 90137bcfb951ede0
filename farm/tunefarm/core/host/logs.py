"""Structured logs. A line carries the job and the device that it is about, as text or as JSON."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType

_fields: ContextVar[Mapping[str, object]] = ContextVar("log_fields", default=MappingProxyType({}))


@contextlib.contextmanager
def about(**fields: object) -> Iterator[None]:
    """Adds the fields that are not empty to every line from this block, and from the tasks that it starts."""
    token = _fields.set({**_fields.get(), **{name: value for name, value in fields.items() if value}})
    try:
        yield
    finally:
        _fields.reset(token)


class Formatter(logging.Formatter):
    """Formats each record as one line. Names and messages come from other hosts, so line breaks are escaped."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03}Z"
        fields, message = _fields.get(), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            line = {"time": when, "level": record.levelname.lower(), "message": message, **fields}
            return json.dumps(line | ({"traceback": trace} if trace else {}), default=str)
        pairs = "".join(
            f" {name}={json.dumps(value, ensure_ascii=False, default=str)}" for name, value in fields.items()
        )
        return printable(f"{when} {record.levelname} {message}{pairs}") + (f"\n{trace}" if trace else "")


def printable(text: str) -> str:
    """Escapes control characters, so that they do not reach a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
