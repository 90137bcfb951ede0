"""Finds the operator for a stored spec or for words on a command line."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tunefarm.core.custom.spec import custom_from_spec
from tunefarm.core.custom.workload import CUSTOM
from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.operators.attention.workload import attention
from tunefarm.core.operators.contraction.workload import Contraction, bmm, einsum, matmul
from tunefarm.core.operators.rows.workload import layernorm, softmax
from tunefarm.core.recording import Recorded
from tunefarm.core.sizes import named_sizes, read_size
from tunefarm.core.target import RECORDING
from tunefarm.core.workload import Workload

_Reader = Callable[[Mapping[str, Any]], Workload]
_COMMON = ("dtype", "threads")
_OF_CONTRACTIONS = (*_COMMON, "out_dtype", "epilogue", "constant")
_SIZED: dict[str, tuple[str, Callable[..., Workload], Collection[str]]] = {
    "matmul": ("M N K", matmul, _OF_CONTRACTIONS),
    "bmm": ("B M N K", bmm, _OF_CONTRACTIONS),
    "softmax": ("ROWS COLS", softmax, _COMMON),
    "layernorm": ("ROWS COLS", layernorm, (*_COMMON, "eps", "residual")),
    "attention": ("B H S D", attention, (*_COMMON, "mask", "causal", "keys", "scale", "layout")),
}
"""Each with its sizes, its function and its options."""
USAGE = ", ".join(
    [*(f"{name} {sizes}" for name, (sizes, *_) in _SIZED.items()), "einsum 'mk,kn->mn' m=… n=… k=…", "or a file"]
)


def _sized_reader(make: Callable[..., Workload]) -> _Reader:
    return lambda spec: make(*spec["sizes"], **{name: spec[name] for name in spec.keys() - {"operator", "sizes"}})


@functools.lru_cache(maxsize=32)
def _custom(text: str) -> Workload:
    """Checking a long description takes time, and it is read for every lease."""
    return custom_from_spec(json.loads(text))


_READERS: dict[str, _Reader] = {
    "einsum": Contraction.from_spec,
    RECORDING: Recorded.from_spec,
    CUSTOM: lambda spec: _custom(json.dumps(spec)),
    **{make.__name__: _sized_reader(make) for make in (softmax, layernorm, attention)},
}


def workload_from_spec(spec: Mapping[str, Any]) -> Workload:
    try:
        reader = _READERS.get(spec["operator"])
        if reader is None:
            raise InputError(f"unknown operator {spec['operator']!r}; upgrade tunefarm here")
        return reader(spec)
    except (KeyError, TypeError) as error:
        raise InputError(f"malformed workload ({error!r}); make it with tunefarm's own functions") from None


def workload_from_words(words: Sequence[str], **options: Any) -> Workload:
    """`options` are those that the user gave."""
    if not words:
        raise InputError(f"no workload given; use {USAGE}")
    name, rest = words[0].lower(), words[1:]
    if name == "einsum" and rest:
        return einsum(rest[0], named_sizes(rest[1:]), **only_options(name, options, _OF_CONTRACTIONS))
    if name == "einsum":
        raise InputError("einsum needs an equation and sizes, as in einsum 'mk,kn->mn' m=64 n=64 k=64")
    if name == RECORDING:
        if not 0 < len(rest) < 3:
            raise InputError("recording takes a kernel's name and perhaps a shape, as in recording gemm")
        only_options("a recorded kernel", options, ())
        return Recorded(*rest)
    if name not in _SIZED:
        raise InputError(f"unknown workload {words[0]!r}; {suggestion(name, [*_SIZED, 'einsum']) or f'use {USAGE}'}")
    sizes, make, allowed = _SIZED[name]
    if len(rest) != len(letters := sizes.split()):
        raise InputError(f"{name} takes {len(letters)} sizes, not {len(rest)}; write {name} {sizes}")
    if name == "layernorm" and options.get("epilogue") == "residual":
        options["residual"] = bool(options.pop("epilogue"))
    return make(*map(read_size, letters, rest), **only_options(name, options, allowed))


def only_options(what: str, options: Mapping[str, Any], allowed: Collection[str]) -> dict[str, Any]:
    """Those that are allowed. Any other is an error, unless it changes nothing."""
    idle = {"dtype": "float32", "out_dtype": options.get("dtype", "float32"), "threads": 1, "epilogue": ""}
    for name, value in options.items():
        if name not in allowed and value != idle.get(name):
            raise InputError(f"{what} takes no --{name.replace('_', '-')}; leave it out")
    return {name: value for name, value in options.items() if name in allowed}
