"""Which jobs an entry of a user's kernel answers. Lists of values are not in its key, and so nor is the default."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sqlalchemy import Row

from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for


@dataclass(frozen=True)
class Scope:
    breadth: Sequence[int] = ()
    """This is the breadth of the narrowest job that it won. It is empty if an older release stored the entry."""
    defaults: Mapping[str, bool] = field(default_factory=dict)
    """These are the digests of the defaults that it was checked against, each with whether it agreed."""
    beat: Mapping[str, float] = field(default_factory=dict)
    """These are the slots and stamps of the entries that it has beaten, though their stored times are shorter."""

    @classmethod
    def of(cls, row: Row[Any]) -> Self:
        return cls(**row.scope or {})

    @classmethod
    def of_winner(cls, problem: Problem, slot: str, latency_us: float, rows: Sequence[Row[Any]]) -> Self:
        """Returns the scope of a job's winner, given the problem's entries so far, of which it may be one."""
        earlier, workload = next((cls.of(row) for row in rows if row.slot == slot), cls()), problem.workload
        beat = {
            row.slot: row.verified_unix_s
            for row in rows
            if row.slot != slot
            and row.figures["latency_us"] <= latency_us
            and (workload.allows(row.config) or earlier.beat.get(row.slot) == row.verified_unix_s)
        }
        judged = {default_digest(problem): True} if workload.judged_by_default else {}
        breadth = _breadth(problem)
        return cls(min(list(earlier.breadth) or breadth, breadth), {**earlier.defaults, **judged}, beat)

    def outlives_dispute(self, problem: Problem) -> bool:
        """Says whether the entry stays when a job's default has been judged wrong.

        Such a job corrects the reference of lists like its own, but a narrower job keeps its default and its entry.
        """
        narrower = bool(self.defaults) and list(self.breadth) < _breadth(problem)
        return narrower or self.defaults.get(default_digest(problem), False)

    def without_default(self, problem: Problem) -> Self | None:
        """Returns the scope of an entry that has failed for the problem, or None if it answers nobody else."""
        if not problem.workload.judged_by_default:
            return None
        defaults = {**self.defaults, default_digest(problem): False}
        return replace(self, defaults=defaults) if any(defaults.values()) else None


def best_of(rows: Sequence[Row[Any]]) -> Row[Any]:
    """Returns the fastest of a problem's entries that none of the others has beaten."""
    beaten = {one for row in rows if row.scope for one in Scope.of(row).beat.items()}
    unbeaten = (row for row in rows if (row.slot, row.verified_unix_s) not in beaten)
    return min(unbeaten, key=lambda row: row.figures["latency_us"])


@functools.lru_cache(maxsize=16)
def default_digest(problem: Problem) -> str:
    """Caches the default's digest, since finding the default of a user's space may take a search."""
    space = space_for(problem)
    return space.schedule(space.default()).digest


def _breadth(problem: Problem) -> list[int]:
    """A job is wider if it lists more values, or as many with fewer restrictions."""
    spec = problem.workload.to_spec()
    return [sum(map(len, spec["parameters"].values())), -len(spec.get("restrictions", ()))]
