"""Finds the operator for a stored spec or for words on a command line."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from tunefarm.core.contraction import Contraction, Options, bmm, einsum, matmul
from tunefarm.core.errors import InputError
from tunefarm.core.recording import Recorded
from tunefarm.core.target import RECORDING
from tunefarm.core.workload import Workload

_READERS: dict[str, Callable[[Mapping[str, Any]], Workload]] = {
    "einsum": Contraction.from_spec,
    RECORDING: Recorded.from_spec,
}
_SIZED: dict[str, tuple[str, Callable[..., Workload]]] = {"matmul": ("MNK", matmul), "bmm": ("BMNK", bmm)}
_USAGE = "use matmul M N K, bmm B M N K, or einsum 'mk,kn->mn' m=… n=… k=…"


def workload_from_spec(spec: Mapping[str, Any]) -> Workload:
    try:
        reader = _READERS.get(spec["operator"])
        if reader is None:
            raise InputError(f"unknown operator {spec['operator']!r}; upgrade tunefarm here")
        return reader(spec)
    except (KeyError, TypeError) as error:
        raise InputError(f"malformed workload ({error!r}); make it with tunefarm's own functions") from None


def workload_from_words(words: Sequence[str], **options: Unpack[Options]) -> Workload:
    if not words:
        raise InputError(f"no workload given; {_USAGE}")
    name, rest = words[0].lower(), words[1:]
    if name == "einsum" and rest:
        return einsum(rest[0], _named_sizes(rest[1:]), **options)
    if name == "einsum":
        raise InputError("einsum needs an equation and sizes, as in einsum 'mk,kn->mn' m=64 n=64 k=64")
    if name == RECORDING:
        if not 0 < len(rest) < 3:
            raise InputError("recording takes a kernel's name and perhaps a shape, as in recording gemm")
        if matmul(1, 1, 1, **options) != matmul(1, 1, 1):
            raise InputError("a recorded kernel takes no dtype, epilogue or threads; leave them out")
        return Recorded(*rest)
    if name not in _SIZED:
        raise InputError(f"unknown workload {words[0]!r}; {_USAGE}")
    letters, make = _SIZED[name]
    if len(rest) != len(letters):
        raise InputError(f"{name} takes {len(letters)} sizes, not {len(rest)}; write {name} {' '.join(letters)}")
    return make(*map(_size, letters, rest), **options)


def _named_sizes(words: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"cannot read {word!r} as a size; write it as INDEX=SIZE, as in m=64")
        if name in sizes:
            raise InputError(f"size {name} is given twice; give it once")
        sizes[name] = _size(name, text)
    return sizes


def _size(name: str, text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,40}", text):
        raise InputError(f"size {name} is {text!r}; give a whole number of 1 or more")
    return int(text)
