"""Element-wise steps that a kernel applies to its sums before it stores them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.workload import Array

OPERAND_STEPS = ("bias", "residual")
GELU_STEPS = ("gelu", "gelu_tanh")
_MAX_STEPS = 16
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Step:
    name: str
    factor: float = 1.0

    def __str__(self) -> str:
        return f"scale={np.float32(self.factor)!s}" if self.name == "scale" else self.name


def parse_epilogue(steps: str | Iterable[str]) -> tuple[Step, ...]:
    words = steps.split(",") if isinstance(steps, str) else steps
    parsed = tuple(_parse_step(word) for word in (str(word).strip().lower() for word in words) if word)
    if len(parsed) > _MAX_STEPS:
        raise InputError(f"the epilogue has {len(parsed)} steps; use at most {_MAX_STEPS}")
    for name in OPERAND_STEPS:
        if parsed.count(Step(name)) > 1:
            raise InputError(f"the epilogue names {name} twice; add the two together first and name it once")
    return parsed


def _parse_step(word: str) -> Step:
    if word in (*OPERAND_STEPS, *GELU_STEPS, "relu"):
        return Step(word)
    name, _, text = word.partition("=")
    if name.strip() != "scale":
        near = suggestion(word, (*OPERAND_STEPS, *GELU_STEPS, "relu"))
        raise InputError(
            f"unknown epilogue step {word!r}; {near or 'use bias, relu, gelu, gelu_tanh, residual or scale=V'}"
        )
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not float(_FLOAT32.tiny) <= abs(factor) <= float(_FLOAT32.max):
        raise InputError(f"{word!r} needs a non-zero number that fits float32, as in scale=0.125")
    return Step("scale", float(np.float32(factor)))


def apply_exactly(
    steps: Sequence[Step], values: Array, slack: Array, operands: Mapping[str, Array]
) -> tuple[Array, Array]:
    """Applies the steps in float64, and widens `slack` by what float32 arithmetic may add at each."""
    for step in steps:
        if step.name in GELU_STEPS:
            slack = 1.13 * slack + 1e-6 * np.abs(values)  # 1.13 is gelu's steepest slope.
        values = _gelu(values) if step.name == "gelu" else apply_step(step, values, operands)
        slack = abs(step.factor) * slack + float(_FLOAT32.eps) * np.abs(values)
    return values, slack + float(_FLOAT32.tiny)


def apply_step(step: Step, values: Array, operands: Mapping[str, Array]) -> Array:
    """Applies one step in place. numpy has no erf, so both forms of gelu take the tanh form here."""
    if step.name in OPERAND_STEPS:
        values += operands[step.name]
    elif step.name == "relu":
        np.maximum(values, 0, out=values)
    elif step.name == "scale":
        values *= step.factor
    else:
        values *= 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * values * (1 + 0.044715 * values * values))
    return values


def _gelu(values: Array) -> Array:
    erfc = np.fromiter(map(math.erfc, (values * -math.sqrt(0.5)).flat), np.float64, values.size)
    return np.asarray(0.5 * values * erfc.reshape(values.shape))
