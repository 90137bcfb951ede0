"""The workloads and targets that a tracker admits. Within these, a space or a source costs little to make.

They hold on arrival only, so whatever an earlier release stored can still be read.
"""

import functools
import itertools
import json
from collections.abc import Mapping
from typing import Any

from tunefarm.core.custom.fields import plain_key
from tunefarm.core.custom.workload import CUSTOM, CustomKernel
from tunefarm.core.errors import InputError
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.rotary.workload import Rotary
from tunefarm.core.target import Target
from tunefarm.core.workload import Workload
from tunefarm.wire.messages import read_object, read_target, read_workload

MAX_THREADS = 4096
MAX_HEAD_DIMENSION = 4096
MAX_TENSOR_BYTES = 1 << 56
_MAX_BUILT_IN_CHARACTERS = 4096
_MAX_JSON_VALUES = 3 << 19
"""Commas and opening brackets are counted for them, so this has room for those of a user's source too."""
_MAX_FLAG = 1000
_MAX_PROPERTIES, _MAX_PROPERTY_TEXT, _MAX_PROPERTY = 64, 255, 1 << 48
_GPU_PROPERTIES = {
    "sm": (1, 999),
    "sms": (1, 4096),
    "shared_bytes_per_sm": (48 << 10, 16 << 20),
    "shared_bytes_per_block": (48 << 10, 16 << 20),
    "threads_per_sm": (1024, 1 << 16),
    "blocks_per_sm": (1, 1024),
}
"""Every GPU since Fermi reaches the lower ends, which the templates rely on."""


@functools.lru_cache(maxsize=16)
def admitted_workload(text: str) -> Workload:
    if sum(map(text.count, ",[{")) > _MAX_JSON_VALUES:
        raise InputError(f"a workload's JSON may hold at most {_MAX_JSON_VALUES:,} values; give shorter lists")
    if (spec := read_object(text, "workload")).get("operator") == CUSTOM:
        _check_evaluated(spec)
    elif len(text) > _MAX_BUILT_IN_CHARACTERS:
        raise InputError(
            f"a built-in workload's JSON may have at most {_MAX_BUILT_IN_CHARACTERS:,} characters; "
            "make it with tunefarm's own functions"
        )
    workload = read_workload(text)
    if excess := _excess(workload):
        raise InputError(f"{str(workload)[:200]}: {excess}")
    return workload


def _excess(workload: Workload) -> str:
    if workload.threads > MAX_THREADS:
        return f"no host has so many cores; give --threads of at most {MAX_THREADS:,}"
    depth = (
        workload.depth if isinstance(workload, Attention) else workload.columns if isinstance(workload, Rotary) else 0
    )
    if depth > MAX_HEAD_DIMENSION:
        return f"the head dimension may be at most {MAX_HEAD_DIMENSION:,}; check the order of the sizes"
    if workload.moved_bytes > MAX_TENSOR_BYTES:
        return "it is larger than any device's memory; use smaller sizes"
    if isinstance(workload, CustomKernel):
        if any(len(flag) > _MAX_FLAG for flag in workload.spec.get("flags", ())):
            return f"a flag may have at most {_MAX_FLAG:,} characters; move its definition to the source"
        if not _is_unicode(workload.spec):
            return "it holds half of a surrogate pair; save its files as UTF-8"
    return ""


def _is_unicode(data: object) -> bool:
    try:
        json.dumps(data, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return False
    return True


def _check_evaluated(spec: Mapping[str, Any]) -> None:
    """A job file may give values and shapes as expressions, which the client evaluates. Each can take a second."""

    def items(value: object) -> list[Any]:
        return value if isinstance(value, list) else [value]

    def named(table: object, *names: str) -> list[Any]:
        pairs = table.items() if isinstance(table, dict) else ()
        return [value for key, value in pairs if plain_key(key) in names]

    lists = (one for table in named(spec, "parameters") if isinstance(table, dict) for one in table.values())
    arguments = (one for listed in named(spec, "arguments") for one in items(listed))
    numbers = (
        one for argument in arguments for given in named(argument, "shape", "value", "fill") for one in items(given)
    )
    if any(isinstance(one, str) and one not in ("inf", "-inf", "nan") for one in itertools.chain(lists, numbers)):
        raise InputError(
            "a kernel is sent with its parameters as lists, and its shapes and values as numbers; "
            "make it with tunefarm's own functions"
        )


def admitted_target(text: str) -> Target:
    target = read_target(text)
    if len(target.properties) > _MAX_PROPERTIES:
        raise InputError(f"a target may have at most {_MAX_PROPERTIES} properties; use the one that its agent reports")
    ranges = _GPU_PROPERTIES if target.kind.accelerator else {}
    if missing := [name for name in ranges if name not in target.properties]:
        raise InputError(f"a GPU target needs {missing[0]}; use the one that its agent reports")
    for name, value in target.properties.items():
        low, high = ranges.get(name, (-_MAX_PROPERTY, _MAX_PROPERTY))
        sound = low <= value <= high if isinstance(value, int) else name not in ranges and _is_short_text(value)
        if not (sound and _is_short_text(name)):
            text_too = "" if name in ranges else f", or plain text of at most {_MAX_PROPERTY_TEXT} characters"
            raise InputError(
                f"the target's {name[:40]!r} is {repr(value)[:40]}; "
                f"give a whole number from {low:,} to {high:,}{text_too}"
            )
    return target


def _is_short_text(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _MAX_PROPERTY_TEXT and value.isprintable()
