"""The pool: a bounded sample of a template's trials, and those of its problems that are nearest to a new one."""

import itertools
import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from tunefarm.core.index import divisor_of, largest
from tunefarm.core.keys import digest_json
from tunefarm.core.ranges import Sizes
from tunefarm.core.target import FLUSHED, WARM, Problem
from tunefarm.core.trial import Observation, read_by_size
from tunefarm.core.workload import Workload
from tunefarm.kernels.backends import space_for

Item = TypeVar("Item")

MAX_PROBLEMS = 192
MAX_TRIALS = 32_000
MIN_TRIALS = 16
HINTS_FROM_EACH = 16
SIZES_OF_A_RANGE = 4
"""A range joins the pool as so many problems of fixed sizes."""
NEIGHBOURS = 6
BATCH_WEIGHT = 0.25
"""The first extent is the batch size, which counts for less in a distance."""
_MISMATCH_DISTANCE = 2.0
_HELD_OUT_ONE_IN = 8


class TemplateId(NamedTuple):
    """A template at one version. Each has its own pool and its own model."""

    name: str
    version: int


@dataclass(frozen=True)
class PooledTrial:
    digest: str
    """This is the digest of the trial's schedule."""
    observation: Observation
    number: int = 0
    """This is the store's sequence number, which is higher for later trials."""


@dataclass(frozen=True)
class Sample:
    """A problem's fastest trials, and as many again in the order of their digests, which is as good as random."""

    problem: Problem
    trials: Sequence[PooledTrial]

    @property
    def held_out(self) -> list[bool]:
        """Marks the held-out trials. No model ever trains on them, so any two can be compared on them."""
        salt = int(digest_json([self.problem.workload.digest, self.problem.target.name])[:8], 16)
        return [(int(trial.digest[-8:], 16) + salt) % _HELD_OUT_ONE_IN == 0 for trial in self.trials]


@dataclass(frozen=True)
class RawSample:
    """A sample as it was stored. A worker parses its JSON, since the tracker has agents to answer meanwhile."""

    problem: Problem
    rows: Sequence[tuple[int, str, str, float | None, float | None, str | None, str | None]]

    def parse(self) -> list[Sample]:
        """A range gives a sample for each of a few of its sizes."""
        found = [
            PooledTrial(
                digest,
                Observation(
                    json.loads(config),
                    latency,
                    baseline,
                    json.loads(resources or "null"),
                    read_by_size(json.loads(by_size or "null")),
                ),
                number,
            )
            for number, digest, config, latency, baseline, resources, by_size in self.rows
        ]
        if not self.problem.workload.ranges:
            return [Sample(self.problem, found)]
        timed = list(dict.fromkeys(one.sizes for trial in found for one in trial.observation.by_size))
        step = max(1, math.ceil(len(timed) / SIZES_OF_A_RANGE))
        return [self._at(sizes, found) for sizes in timed[::-step]]

    def _at(self, sizes: Sizes, trials: Sequence[PooledTrial]) -> Sample:
        """Each trial becomes the fixed schedule that is most like it there."""
        problem = replace(self.problem, workload=self.problem.workload.simplified().at(sizes))
        adapt, own = space_for(problem).adapt, []
        for trial in trials:
            seen = trial.observation
            timed = [(one.latency_us, one.baseline_us) for one in seen.by_size if one.sizes == sizes]
            for latency_us, baseline_us in timed if seen.latency_us else [(None, None)]:
                observation = Observation(adapt(seen.config), latency_us, baseline_us, seen.resources)
                own.append(replace(trial, observation=observation))
        return Sample(problem, own)


def half_share(problems: int) -> int:
    """Returns how many of each problem's trials go into each half of its sample."""
    return MAX_TRIALS // max(1, problems) // 2


def distance(one: Sequence[int], other: Sequence[int]) -> float:
    """Sums the log2 ratios of two workloads' extents."""
    steps = [abs(math.log2(ours / theirs)) for ours, theirs in itertools.zip_longest(one, other, fillvalue=1)]
    return sum(steps) - (1 - BATCH_WEIGHT) * sum(steps[:1])


def nearest_sizes(ranged: Workload, other: Workload) -> Sizes:
    """The sizes in a simplified range that are nearest to another workload's."""
    ours, theirs = ranged.rangeable, other.rangeable
    wanted = ((one, largest(theirs.get(one.name, 1)) // divisor_of(ours[one.name])) for one in ranged.ranges)
    return tuple(min(max(size, one.low), one.high) for one, size in wanted)


class ProblemTraits(NamedTuple):
    """What makes two problems near or far."""

    extents: Sequence[int]
    variant: str
    target: str
    timing: str

    @classmethod
    def of(cls, problem: Problem) -> "ProblemTraits":
        return cls(problem.workload.extents, problem.workload.variant, problem.target.name, problem.timing)

    def distance(self, other: "ProblemTraits") -> float:
        unlike = (other.target != self.target) + (other.variant != self.variant)
        unlike += {other.timing, self.timing} == {WARM, FLUSHED}
        return distance(self.extents, other.extents) + _MISMATCH_DISTANCE * unlike


def nearest(problem: Problem, others: Collection[Problem]) -> list[Problem]:
    own = ProblemTraits.of(problem)

    def distance_to(other: Problem) -> float:
        if other.workload.ranges:
            whole = other.workload.simplified()
            other = replace(other, workload=whole.at(nearest_sizes(whole, problem.workload)))
        return own.distance(ProblemTraits.of(other))

    return sorted((other for other in others if other.key != problem.key), key=distance_to)[:NEIGHBOURS]


def interleave(groups: Iterable[Sequence[Item]]) -> list[Item]:
    """Takes each group's first, then each one's second, and so on."""
    return [item for turn in itertools.zip_longest(*groups) for item in turn if item]
