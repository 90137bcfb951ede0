"""Chooses the schedules to verify: some of every engine, for this GPU and for the V100 and the T4 if it is newer."""

import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass

from tunefarm.core.errors import InputError
from tunefarm.core.gpus import Limits, catalogued, gpu_target, limits_of
from tunefarm.core.schedule import Config, Value
from tunefarm.core.target import Problem, Target
from tunefarm.core.workload import Workload
from tunefarm.kernels.backends import space_for
from tunefarm.kernels.space import Source, Space
from tunefarm.search.pool import interleave

_OLDER_GPUS = ("t4", "v100")


@dataclass(frozen=True)
class Case:
    """A workload on one engine, in the source that is made for one sm."""

    workload: Workload
    space: Space
    sm: int
    engine: Value | None
    """The engine is None where the template has no such knob."""

    @property
    def kind(self) -> str:
        return f"{self.space.template}{f' on {self.engine}' if self.engine else ''}, source for sm_{self.sm}"

    def on_engine(self, config: Config) -> Config:
        return self.space.repair({**config, "engine": self.engine}) if self.engine else config


@dataclass(frozen=True)
class Sample:
    case: Case
    config: Config

    def render(self) -> Source:
        return self.case.space.render(self.config)


def find_cases(workloads: Iterable[Workload], gpu: Target) -> tuple[list[Case], dict[str, str]]:
    """Returns the cases, with every kind among the first, and the reason for each workload that a space refuses."""
    kinds: dict[str, list[Case]] = {}
    refused = {}
    for target, workload in itertools.product(_source_targets(gpu), workloads):
        sm = target.properties["sm"]
        try:
            space = space_for(Problem(workload, target))
        except InputError as error:
            refused[f"{workload}, source for sm_{sm}"] = str(error)
            continue
        for engine in next((knob.values for knob in space.knobs if knob.name == "engine"), (None,)):
            case = Case(workload, space, sm, engine)
            kinds.setdefault(case.kind, []).append(case)
    return interleave(kinds.values()), refused


def sample_schedules(cases: Sequence[Case], count: int) -> list[Sample]:
    """Takes each case's default schedule, and then random ones, until there are `count`."""
    rng = random.Random(0)
    return [
        Sample(case, case.on_engine(case.space.default() if number < len(cases) else case.space.sample(rng)))
        for number, case in zip(range(count), itertools.cycle(cases))
    ]


def most_varied(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Picks greedily the samples that add the most coverage to their engine: first of knobs' uses, then of source."""
    unseen, chosen = {number: _traits(sample) for number, sample in enumerate(samples)}, list[Sample]()
    while unseen and len(chosen) < count:
        seen = unseen.pop(best := max(unseen, key=lambda number: list(map(len, unseen[number]))))
        unseen = {number: list(map(set.difference, own, seen)) for number, own in unseen.items()}
        chosen.append(samples[best])
    return chosen


def _traits(sample: Sample) -> list[set[object]]:
    """A knob such as `split_depth` has code of its own once it is over 1. The source's names show its other paths."""
    uses = [(name, min(value, 2) if isinstance(value, int) else value) for name, value in sample.config.items()]
    # The workload's own name is no path, and would make every workload seem to add one.
    text = re.sub(r"tunefarm_[0-9a-f]+", "", sample.render().text)
    # With a variable's type, since either operand may be the one that is copied in an unusual way.
    names = [*re.findall(r"[A-Za-z_][\w.]*", text), *re.findall(r"(\w+)<[^<>]*> (\w+)", text)]
    # A small index shows that a loop is unrolled more than once.
    names += re.findall(r"\w+\[[012]\]", text)
    return [{(sample.case.space.template, sample.case.engine, one) for one in kind} for kind in (uses, names)]


def _source_targets(gpu: Target) -> Iterator[Target]:
    """An older GPU keeps only the limits that this one has too, since its kernels are to run here."""
    yield gpu
    for older in filter(None, map(catalogued, _OLDER_GPUS)):
        if older.properties["sm"] < gpu.properties["sm"]:
            limits = Limits(*map(min, astuple(limits_of(older)), astuple(limits_of(gpu))))
            yield gpu_target(older.properties["name"], older.properties["sm"], older.properties["sms"], limits)
