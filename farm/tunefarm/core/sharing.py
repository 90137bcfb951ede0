"""A tuned schedule as it travels between farms: one line of JSON, with no source of ours and no binary."""

import json
from dataclasses import dataclass
from enum import StrEnum

from tunefarm.core.keys import digest_json
from tunefarm.core.schedule import Config
from tunefarm.core.target import IMPORTED, Problem, Target
from tunefarm.core.workload import Workload

FORMAT = 1
MAX_LINES_AT_ONCE = 200
MAX_CHARACTERS_AT_ONCE = 4 << 20
"""A call ends with the line that passes this, since a line may hold a user's source."""


class ImportState(StrEnum):
    VERIFYING = "verifying"
    VERIFIED = "verified"
    FAILED = "failed"
    WAITING = "waiting"
    """No device of its target can take it now. It guides searches meanwhile."""
    GUIDING = "guiding"
    """It is for a user's own source, which an import never runs."""
    OUTDATED = "outdated"
    """Its knobs are those of another version of its template."""


@dataclass(frozen=True)
class SharedSchedule:
    workload: Workload
    target: Target
    template: str
    version: int
    variants: tuple[Config, ...]
    """A range has several, and any other workload one."""

    @property
    def imported(self) -> Problem:
        return Problem(self.workload, self.target, IMPORTED)

    @property
    def digest(self) -> str:
        return digest_json([self.template, self.version, list(map(dict, self.variants))])

    def to_line(self, latency_us: float) -> str:
        """`about` and the time are for people. Keys are sorted, so that lines sort by `about`."""
        schedule = {"variants": self.variants} if self.workload.ranges else {"config": self.variants[0]}
        fields = {
            "about": f"{self.workload} on {self.target.name}",
            "format": FORMAT,
            "latency_us": float(f"{latency_us:.4g}"),
            "target": self.target.to_spec(),
            "template": self.template,
            "version": self.version,
            "workload": self.workload.to_spec(),
            **schedule,
        }
        return json.dumps(dict(sorted(fields.items())))
