"""A product's epilogue: the steps that a kernel applies to its sums before it stores them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tunefarm.core.dtypes import FLOAT32
from tunefarm.core.elementwise import Node, X, is_transcendental, operands_of
from tunefarm.core.elementwise_numpy import exactly
from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.operators.contraction.steps import STEP_WORDS, STEPS
from tunefarm.core.workload import Array

_MAX_STEPS = 16
_SCALE = "scale"
_SMALLEST_NORMAL = 2.0**-126
_APPROXIMATION_ERROR = 1e-6
"""The error of a kernel's transcendental functions, relative to the step's input."""


@dataclass(frozen=True)
class Step:
    name: str
    factor: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in (*STEPS, _SCALE):
            raise InputError(
                f"unknown epilogue step {self.name!r}; {suggestion(self.name, STEPS) or f'use {STEP_WORDS}'}"
            )

    @property
    def tree(self) -> Node:
        return X * self.factor if self.name == _SCALE else STEPS[self.name][0]

    @property
    def steepest_slope(self) -> float:
        return abs(self.factor) if self.name == _SCALE else STEPS[self.name][1]

    def __str__(self) -> str:
        return f"{_SCALE}={np.float32(self.factor)!s}" if self.name == _SCALE else self.name


def parse_epilogue(steps: str | Iterable[str]) -> tuple[Step, ...]:
    words = steps.split(",") if isinstance(steps, str) else steps
    parsed = tuple(_parse_step(word) for word in (str(word).strip().lower() for word in words) if word)
    if len(parsed) > _MAX_STEPS:
        raise InputError(f"the epilogue has {len(parsed)} steps; use at most {_MAX_STEPS}")
    for step in parsed:
        if operands_of(step.tree) and parsed.count(step) > 1:
            raise InputError(f"the epilogue names {step} twice; combine the two first and name it once")
    return parsed


def _parse_step(word: str) -> Step:
    name, _, text = word.partition("=")
    if name.strip() != _SCALE:
        return Step(word)
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not _SMALLEST_NORMAL <= abs(factor) <= FLOAT32.largest:
        raise InputError(f"{word!r} needs a non-zero number that fits float32, as in scale=0.125")
    return Step(_SCALE, float(np.float32(factor)))


def apply_exactly(
    steps: Sequence[Step], values: Array, slack: Array, operands: Mapping[str, Array]
) -> tuple[Array, Array]:
    """Applies the steps in float64, and widens `slack` by what float32 arithmetic may add at each."""
    for step in steps:
        slack = step.steepest_slope * slack
        if is_transcendental(step.tree):
            slack = slack + _APPROXIMATION_ERROR * np.abs(values)
        values = np.asarray(exactly(step.tree, values, operands))
        slack = slack + FLOAT32.epsilon * np.abs(values)
    return values, slack + _SMALLEST_NORMAL
