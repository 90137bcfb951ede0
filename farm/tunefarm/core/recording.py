"""Trials that were measured elsewhere, and the workload and the target that they stand for."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

from tunefarm.core.choices import Choices
from tunefarm.core.errors import InputError
from tunefarm.core.keys import digest_json
from tunefarm.core.schedule import Config, Value
from tunefarm.core.target import RECORDING, Problem, Target
from tunefarm.core.trial import Measurement
from tunefarm.core.workload import Argument, Workload

_MOST_NAME = 200
_MOST_EXTENTS = 32


@dataclass(frozen=True)
class Recorded(Workload):
    """A kernel that is known only from recordings, so it can be searched but not built."""

    kernel: str
    shape: str = ""
    """Free text. The numbers in it are taken as the sizes."""
    threads = 1
    recorded = True

    def __post_init__(self) -> None:
        names = self.kernel, self.shape or "-"
        if not all(isinstance(name, str) and 0 < len(name) <= _MOST_NAME and name.isprintable() for name in names):
            raise InputError(f"a recorded kernel's name and shape must be plain text of 1 to {_MOST_NAME} characters")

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
        return tuple(max(1, int(digits)) for digits in re.findall("[0-9]{1,18}", self.shape)[:_MOST_EXTENTS])

    def __str__(self) -> str:
        return f"{RECORDING} {self.kernel} {self.shape}".rstrip()


@dataclass(frozen=True)
class Row:
    number: int
    """Among the file's rows, from 0."""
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
        """Its target is named for the content too, since two files of one name need not agree."""
        results = sorted(
            ([row.config[name] for name in sorted(row.config)], row.result.latency_us or 0) for row in self.rows
        )
        content = digest_json([sorted(self.rows[0].config), results])[:16]
        properties = {**asdict(self.workload), "device": self.device, "content": content}
        choices = Choices.of([row.config for row in self.rows]).to_bytes()
        return Problem(self.workload, Target(RECORDING, properties), choices=choices)

    @property
    def imported(self) -> Problem:
        """Imported rows have a problem of their own, so no job takes them for its history, and none is an exact hit."""
        return replace(self.problem, timing="imported")

    def find(self, config: Config) -> Row | None:
        return self._by_config.get(frozenset(config.items()))

    @cached_property
    def _by_config(self) -> dict[frozenset[tuple[str, Value]], Row]:
        return {frozenset(row.config.items()): row for row in self.rows}
