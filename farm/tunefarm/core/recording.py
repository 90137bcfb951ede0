"""Trials that were measured elsewhere, and the workload and the target that they stand for."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

from tunefarm.core.choices import Choices
from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.keys import digest_json
from tunefarm.core.schedule import Config, Value
from tunefarm.core.target import IMPORTED, RECORDING, Problem, Target
from tunefarm.core.trial import Measurement
from tunefarm.core.workload import Argument, Workload

_MAX_NAME = 200
_MAX_EXTENTS = 32


@dataclass(frozen=True)
class Recorded(Workload):
    """A kernel that is known only from recordings, so it can be searched but not built."""

    kernel: str
    shape: str = ""
    """The shape is free text, and the numbers in it are taken as the sizes."""
    threads = 1
    recorded = True

    def __post_init__(self) -> None:
        names = self.kernel, self.shape or "-"
        if not all(isinstance(name, str) and 0 < len(name) <= _MAX_NAME and name.isprintable() for name in names):
            raise InputError(f"a recorded kernel's name and shape must be plain text of 1 to {_MAX_NAME} characters")

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        return cls(spec["kernel"], spec.get("sizes", ""))

    def to_spec(self) -> dict[str, Any]:
        return {"operator": RECORDING, "kernel": self.kernel, **({"sizes": self.shape} if self.shape else {})}

    def simplified(self) -> Self:
        return self

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return ()

    @property
    def flops(self) -> int:
        return 0

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(max(1, int(digits)) for digits in re.findall("[0-9]{1,18}", self.shape)[:_MAX_EXTENTS])

    def __str__(self) -> str:
        return f"{RECORDING} {self.kernel} {self.shape}".rstrip()


@dataclass(frozen=True)
class Row:
    number: int
    """This is the row's position in its file, from 0."""
    config: Config
    result: Measurement


@dataclass(frozen=True)
class Recording:
    """One shape of one kernel on one device, with each config once."""

    workload: Recorded
    device: str
    rows: tuple[Row, ...]

    @cached_property
    def problem(self) -> Problem:
        """The problem's target includes a digest of the rows, since two files of one name need not agree."""
        names = sorted(self.rows[0].config)
        results = sorted(([row.config[name] for name in names], row.result.latency_us or 0) for row in self.rows)
        content = digest_json([names, results])[:16]
        properties = {**asdict(self.workload), "device": self.device, "content": content}
        return Problem(self.workload, Target(RECORDING, properties), choices=self.choices)

    @cached_property
    def choices(self) -> bytes:
        return Choices.of([row.config for row in self.rows]).to_bytes()

    @property
    def imported(self) -> Problem:
        """Imported rows have a problem of their own, so no job takes them for its history, and none is an exact hit."""
        return replace(self.problem, timing=IMPORTED)

    def find(self, config: Config) -> Row | None:
        return self._by_config.get(frozenset(config.items()))

    @cached_property
    def _by_config(self) -> dict[frozenset[tuple[str, Value]], Row]:
        return {frozenset(row.config.items()): row for row in self.rows}


@dataclass(frozen=True)
class TemplateRecording:
    """Trials of one of tunefarm's own templates, which `gpu-check` measured."""

    workload: Workload
    target: Target
    template: str
    version: int
    rows: tuple[Row, ...]

    @property
    def imported(self) -> Problem:
        return Problem(self.workload, self.target, IMPORTED)


def tied_to(workload: CustomKernel, recording: Recording) -> Recording:
    """Gives the rows the job's own names and values. A parameter that only one side has must be constant there."""
    parameters = workload.spec["parameters"]
    columns = {re.sub(r"[-\s]+", "_", name.lower()): name for name in recording.rows[0].config}
    for name, values in parameters.items():
        if name.lower() not in columns and len(values) > 1:
            near = suggestion(name, columns.values()) or f"they have {', '.join(columns.values())}"
            raise InputError(f"the rows have no {name}, which the job varies; {near}")
    extra = [column for plain, column in columns.items() if plain not in map(str.lower, parameters)]
    for column in extra:
        if len({row.config[column] for row in recording.rows}) > 1:
            raise InputError(
                f"the rows vary {column}, which is no parameter of the job; add it, or keep one value's rows"
            )
    # 1, 1.0 and true are equal, but make other digests.
    own = {
        name: {spelling: value for value in values for spelling in (str(value), value)}
        for name, values in parameters.items()
    }

    def config(given: Config) -> Config:
        found = {name: given.get(columns.get(name.lower(), ""), values[0]) for name, values in parameters.items()}
        for name, value in found.items():
            if (
                value not in own[name]
                and isinstance(value, str) != isinstance(parameters[name][0], str)
                and str(value) not in own[name]
            ):
                raise InputError(
                    f"a row has {name} = {value!r}, and the job has values such as {parameters[name][0]!r}"
                )
        return {name: own[name].get(value, own[name].get(str(value), value)) for name, value in found.items()}

    return replace(recording, rows=tuple(Row(row.number, config(row.config), row.result) for row in recording.rows))
