"""What workers compute. Each task is a pure function, so a worker that dies loses nothing."""

import functools
import json
import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from tunefarm.core.dispatch import TableRow
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.ranges import Sizes, corners
from tunefarm.core.reports import ModelReport
from tunefarm.core.schedule import Build, Config
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import Measurement, Observation, Outcome
from tunefarm.kernels import backends
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.kernels.space import Source, Space
from tunefarm.model.bundle import ModelBundle
from tunefarm.model.training_log import Scores
from tunefarm.runtime.cores import spare_core
from tunefarm.search import active_learning as uncertainty
from tunefarm.search.pool import RawSample, Sample, TemplateId
from tunefarm_tracker.learning.policy import Guidance, PackedModel

if TYPE_CHECKING:
    from tunefarm.model.shared import SharedModel
    from tunefarm.search.proposing import Search
    from tunefarm.search.ranges import RangeSearch
    from tunefarm.search.variants import Regrets

# The search and the model are imported inside the tasks that need them: the tracker and compiles need no XGBoost.

_searching = threading.Lock()  # Until Ray has started, tasks run in threads, and share the kept searches.


@functools.lru_cache(maxsize=64)
def space_of(problem: Problem) -> Space:
    return backends.space_for(problem)


def template_of(problem: Problem) -> TemplateId:
    return TemplateId(space_of(problem).template, space_of(problem).version)


def build(problem: Problem, config: Config) -> Build | Measurement:
    try:
        space = space_of(problem)
        source = space.render_trial(config) if isinstance(space, RangeSpace) else space.render(config)
    except InputError as error:
        return Measurement(Outcome.INVALID, message=str(error))
    return backends.compile_for(problem.target, source)


def build_now(target: Target, source: Source) -> Build:
    """Compiles for a caller who is waiting. It keeps off the cores where a kernel is being timed only if it can."""
    with spare_core(wait=False):
        return backends.build_source(target, source)


def try_build_now(problem: Problem, config: Config) -> Build | Measurement:
    with spare_core(wait=False):
        return build(problem, config)


def check_space(problem: Problem) -> None:
    """Raises if the problem has no schedule at all. Finding a user's first may take a moment, so it is kept."""
    if not problem.target.recorded:
        space_of(problem).default()


def propose(
    problem: Problem,
    guidance: Guidance,
    history: Sequence[Observation],
    pending: Sequence[Config],
    taken: Collection[str],
    count: int,
    seed: str,
) -> list[tuple[Config, Scores]]:
    with _searching:
        search = (
            _search(problem, guidance)
            if not problem.workload.ranges
            else _range_search(problem, guidance.model, json.dumps(guidance.band_hints), guidance.learns)
        )
        return search.propose(history, pending, taken, count, seed)


def join_variants(
    problem: Problem, guidance: Guidance, contenders: Sequence[Config], regrets: "Regrets"
) -> tuple[list[Config], list[TableRow], Build]:
    """Chooses a range's variants and their table, and builds its kernel. The first contender is the default."""
    from tunefarm.search.prior import Prior
    from tunefarm.search.variants import TableBuilder, choose_variants

    space, model = space_of(problem), _load(guidance.model) if guidance.model else None
    assert isinstance(space, RangeSpace)

    def speed(sizes: Sizes, config: Config) -> float:
        return max(0.01, float(Prior(space.at(sizes), problem.target.name, model).mean([config])[0]))

    timed, top = {number for own in regrets.values() for number in own}, corners(space.workload)[-1]
    if not (whole := [number for number in timed if space.serves(contenders[number], top)]):
        raise TunefarmError("no finalist that passed serves the largest sizes; tune a narrower range")
    if space.beyond and 0 in whole:
        regrets = {**regrets, space.beyond: {0: 0.0}}
    chosen = {number: contenders[number] for number in choose_variants(regrets, whole)}
    with _searching:
        variants, table = TableBuilder(space, chosen, regrets, speed).build()
    return variants, table, backends.build_source(problem.target, space.join(variants, table))


def predict(problem: Problem, guidance: Guidance) -> Config:
    if guidance.model is None or problem.workload.ranges:
        return next(
            map(space_of(problem).adapt, guidance.hints if problem.target.recorded or problem.workload.custom else ()),
            space_of(problem).default(),
        )
    return _predicted(problem, guidance.model, json.dumps(guidance.hints))


@functools.lru_cache(maxsize=8)
def _predicted(problem: Problem, model: PackedModel, hints: str) -> Config:
    """It has a search of its own, so that a query waits for no job's proposals."""
    from tunefarm.search.proposing import Search

    return Search(space_of(problem), problem.target.name, _load(model), json.loads(hints)).predict()


def disagreement(problem: Problem, model: PackedModel | None) -> float:
    return uncertainty.disagreement(space_of(problem), problem.target.name, _load(model) if model else None)


def check_model(model: PackedModel) -> None:
    _load(model)


def train(
    template: TemplateId, samples: Sequence[RawSample], incumbent: PackedModel | None, last_trial: int
) -> tuple[bytes, int, ModelReport]:
    """Returns a new bundle, its number of training trials, and its report. The new trials are scored first."""
    from tunefarm.search.training import TrainingSet

    training_set, old = TrainingSet(_parsed(samples)), _load(incumbent) if incumbent else None
    batch = training_set.score_batch(old, last_trial)
    new = training_set.train()
    return new.to_bundle(*template).to_bytes(), training_set.trials, training_set.evaluate(new, old, batch)


def evaluate(samples: Sequence[RawSample], model: PackedModel, incumbent: PackedModel | None) -> ModelReport:
    from tunefarm.search.training import TrainingSet

    new = _load(model)
    return TrainingSet(_parsed(samples)).evaluate(new, _load(incumbent) if incumbent else None)


def _parsed(samples: Sequence[RawSample]) -> list[Sample]:
    return [one for raw in samples for one in raw.parse()]


def _search(problem: Problem, guidance: Guidance) -> "Search":
    return _kept_search(problem, guidance.model, json.dumps(guidance.hints), guidance.learns)


@functools.lru_cache(maxsize=8)
def _kept_search(problem: Problem, model: PackedModel | None, hints: str, learns: bool) -> "Search":
    from tunefarm.search.proposing import Search

    shared = _load(model) if model else None
    return Search(space_of(problem), problem.target.name, shared, json.loads(hints), learns=learns)


@functools.lru_cache(maxsize=8)
def _range_search(problem: Problem, model: PackedModel | None, band_hints: str, learns: bool) -> "RangeSearch":
    from tunefarm.search.ranges import RangeSearch

    space = space_of(problem)
    assert isinstance(space, RangeSpace)
    return RangeSearch(
        space, problem.target.name, _load(model) if model else None, json.loads(band_hints), learns=learns
    )


@functools.lru_cache(maxsize=4)
def _load(model: PackedModel) -> "SharedModel":
    from tunefarm.model.shared import SharedModel

    return SharedModel.from_bundle(ModelBundle.from_bytes(model.content))
