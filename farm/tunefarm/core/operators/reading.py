"""Finds the operator for a stored spec or for words on a command line."""

import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tunefarm.core.custom.spec import custom_from_spec
from tunefarm.core.custom.workload import CUSTOM
from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.operators.catalogue import EINSUM, OPERATOR_WORDS, OPERATORS
from tunefarm.core.operators.contraction.equations import ELLIPSIS
from tunefarm.core.recording import Recorded
from tunefarm.core.sizes import named_texts, read_size_or_range
from tunefarm.core.target import RECORDING
from tunefarm.core.workload import Workload

_USAGE = f"{OPERATOR_WORDS}, or a file"


@functools.lru_cache(maxsize=32)
def _custom(text: str) -> Workload:
    """Checking a long description takes time, and it is read for every lease."""
    return custom_from_spec(json.loads(text))


def workload_from_spec(spec: Mapping[str, Any]) -> Workload:
    try:
        name = spec["operator"]
        if name == RECORDING:
            return Recorded.from_spec(spec)
        if name == CUSTOM:
            return _custom(json.dumps(spec))
        if name not in OPERATORS:
            raise InputError(f"unknown operator {name!r}; upgrade tunefarm here")
        given = (spec["equation"], spec["sizes"]) if name == EINSUM.name else spec["sizes"]
        options = {key: value for key, value in spec.items() if key not in ("operator", "equation", "sizes")}
        workload: Workload = OPERATORS[name].function(*given, **options)
    except (KeyError, TypeError) as error:
        raise InputError(f"malformed workload ({error!r}); make it with tunefarm's own functions") from None
    return workload


def workload_from_words(words: Sequence[str], **options: Any) -> Workload:
    """`options` are those that the user gave."""
    if not words:
        raise InputError(f"no workload given; use {_USAGE}")
    name, rest = words[0].lower(), words[1:]
    if name == RECORDING:
        if not 0 < len(rest) < 3:
            raise InputError("recording takes a kernel's name and perhaps a shape, as in recording gemm")
        only_options("a recorded kernel", options, ())
        return Recorded(*rest)
    if (operator := OPERATORS.get(name)) is None:
        raise InputError(f"unknown workload {words[0]!r}; {suggestion(name, OPERATORS) or f'use {_USAGE}'}")
    given = _read_equation(rest) if operator is EINSUM else _read_sizes(name, operator.sizes, rest)
    if "residual" in operator.options and options.get("epilogue") == "residual":
        options["residual"] = bool(options.pop("epilogue"))
    allowed = ("dtype", "threads", *operator.options)
    workload: Workload = operator.function(*given, **only_options(name, options, allowed))
    return workload


def _read_equation(words: Sequence[str]) -> Sequence[object]:
    if not words:
        raise InputError("einsum needs an equation and sizes, as in einsum 'mk,kn->mn' m=64 n=64 k=64")
    texts = named_texts(words[1:])
    axes = (
        [read_size_or_range(ELLIPSIS, one) for one in re.split("[,x]", texts.pop(ELLIPSIS))]
        if ELLIPSIS in texts
        else []
    )
    sizes: dict[str, object] = {name: read_size_or_range(name, text) for name, text in texts.items()}
    return words[0], sizes | ({ELLIPSIS: axes} if axes else {})


def _read_sizes(name: str, sizes: str, words: Sequence[str]) -> Sequence[object]:
    if len(words) != len(letters := sizes.split()):
        raise InputError(f"{name} takes {len(letters)} sizes, not {len(words)}; write {name} {sizes}")
    return list(map(read_size_or_range, letters, words))


def only_options(what: str, options: Mapping[str, Any], allowed: Collection[str]) -> dict[str, Any]:
    """Returns the options that are allowed. Any other is an error, unless it changes nothing."""
    idle = {"dtype": FLOAT32, "out_dtype": options.get("dtype", FLOAT32), "threads": 1, "epilogue": ""}
    for name, value in options.items():
        if name not in allowed and value != idle.get(name):
            raise InputError(f"{what} takes no --{name.replace('_', '-')}; leave it out")
    return {name: value for name, value in options.items() if name in allowed}
