"""Gathers the facts that explain a schedule."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from tunefarm.core.dispatch import look_up
from tunefarm.core.errors import TunefarmError
from tunefarm.core.explanation import Explanation, KnobEffect, Occupancy
from tunefarm.core.index import largest
from tunefarm.core.ranges import sizes_within
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Build, Config, Schedule
from tunefarm.core.target import Problem
from tunefarm.core.wording import summary
from tunefarm.explaining.advice import advice_for
from tunefarm.explaining.limits import occupancy_of, roofline_of
from tunefarm.explaining.trials import MIN_TRIALS, grouped_failures, measured_effects, predicted_effects
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.kernels.space import Space
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.store.queries import insights
from tunefarm_tracker.store.tables import artifacts, entries
from tunefarm_tracker.store.tables.entries import Entry
from tunefarm_tracker.workers import tasks

_MAX_REFERENCE_ENTRIES = 64


async def explain(
    context: TrackerContext, problem: Problem, info: ScheduleInfo, entry: Entry | None, may_compile: bool
) -> Explanation:
    """Explains a schedule. `entry` is its cache entry, if it is an exact hit or lies in a tuned range."""
    if entry and info.range:
        return await _explain_range(context, problem, info, entry)
    workload, space, read = problem.workload, tasks.space_of(problem), context.database.read
    schedule = entry.schedule if entry else space.schedule(info.config)
    history, current = await read(insights.history, problem, schedule), schedule.version == space.version
    others = [] if info.peak_gflops else await read(entries.latest, problem.target.name, _MAX_REFERENCE_ENTRIES)
    references = [(one.problem.workload, one.describe()) for one in others]
    devices = (member.device for member in context.fleet.scheduler.members.values())
    cores = max((device.cores for device in devices if device.target.name == problem.target.name), default=0)
    try:
        occupancy, notes = await _occupancy(context, problem, schedule, entry, history, may_compile and current), []
    except TunefarmError as error:  # All else can be said with no NVRTC.
        occupancy, notes = None, [f"Registers and occupancy are not known: {error}."]
    facts = replace(
        await _from_trials(context, problem, info, schedule, entry, history),
        words=space.describe(info.config) if current else Space.describe(space, info.config),
        roofline=None if workload.recorded or workload.ranges else roofline_of(problem, info, references),
        occupancy=occupancy,
    )
    return replace(facts, advice=[*facts.advice, *advice_for(problem, facts, cores), *notes])


async def _explain_range(context: TrackerContext, problem: Problem, info: ScheduleInfo, entry: Entry) -> Explanation:
    """For one size, it explains that size's variant. For a range, it describes each variant."""
    assert info.range
    space, whole, asked = tasks.space_of(entry.problem), info.range, problem.workload
    schedule, current = replace(entry.schedule, config=info.config), space.owns(entry.schedule)
    history = await context.database.read(insights.history, entry.problem, schedule)
    sizes = tuple(map(largest, sizes_within(entry.problem.workload.simplified(), asked) or ()))

    def describe(number: int) -> list[str]:
        config, at = (
            whole.variants[number],
            next((one.sizes for one in reversed(whole.timings) if one.variant == number), sizes),
        )
        own = (
            space.at(sizes if not asked.ranges else at).describe(config)
            if current and isinstance(space, RangeSpace)
            else Space.describe(space, config)
        )
        return [f"Variant {number}: {own[0]}", *own[1:]]

    numbers = range(len(whole.variants)) if asked.ranges else [look_up(whole.table, sizes) or 0]
    resources = history.resources if problem.target.kind.accelerator and not asked.ranges else None
    facts = replace(
        await _from_trials(context, entry.problem, info, schedule, entry, history),
        words=await context.workers.run_for_caller(lambda: [line for number in numbers for line in describe(number)]),
        roofline=None if asked.ranges else roofline_of(problem, info, ()),
        occupancy=occupancy_of(problem.target, entry.entrypoint.steps_at(sizes)[0], resources) if resources else None,
    )
    return replace(facts, advice=[*facts.advice, *advice_for(entry.problem, facts, 0)])


async def _from_trials(
    context: TrackerContext,
    problem: Problem,
    info: ScheduleInfo,
    schedule: Schedule,
    entry: Entry | None,
    history: insights.History,
) -> Explanation:
    """Returns the facts that are found in the same way for a range as for fixed sizes."""
    winners = info.range.variants if info.range else [info.config] if entry else []
    return Explanation(
        schedule=info,
        words=(),
        roofline=None,
        occupancy=None,
        trials=history.trials,
        knobs=await context.workers.run_for_caller(_knobs, problem, schedule, history, winners),
        failures=grouped_failures(history.failures),
        advice=[] if schedule.version == tasks.space_of(problem).version else [_retuning_advice(problem, schedule)],
        source=await _source(context, problem, schedule, entry),
    )


def _retuning_advice(problem: Problem, schedule: Schedule) -> str:
    return (
        f"It was made with version {schedule.version} of {schedule.template}, which has been rewritten since. To try "
        f"the new schedules against it: `tunefarm tune {problem.workload} --target {problem.target.device_class} "
        "--trials 128`."
    )


def _knobs(
    problem: Problem, schedule: Schedule, history: insights.History, winners: Sequence[Config]
) -> list[KnobEffect]:
    space = tasks.space_of(problem)
    if len(history.timed) >= MIN_TRIALS:
        return measured_effects(history.timed, problem.target.origin, winners)
    understood = space.owns(schedule) and not (problem.workload.custom or problem.workload.recorded)
    return predicted_effects(space, schedule.config, winners) if understood else []


async def _occupancy(
    context: TrackerContext,
    problem: Problem,
    schedule: Schedule,
    entry: Entry | None,
    history: insights.History,
    may_compile: bool,
) -> Occupancy | None:
    if not problem.target.kind.accelerator:
        return None
    if entry and history.resources:
        return occupancy_of(problem.target, entry.entrypoint.steps[0], history.resources)
    if not may_compile:
        return None
    if isinstance(build := await context.workers.run_for_caller(tasks.try_build_now, problem, schedule.config), Build):
        return occupancy_of(problem.target, build.binary.entrypoint.steps[0], build.resources)
    raise TunefarmError(f"it does not build ({summary(build.message)})")


async def _source(context: TrackerContext, problem: Problem, schedule: Schedule, entry: Entry | None) -> str | None:
    if problem.workload.recorded:
        return None
    if entry:
        return (await context.database.read(artifacts.load, entry.source_digest) or b"").decode() or None
    with contextlib.suppress(TunefarmError):
        return await context.workers.run_for_caller(lambda: tasks.space_of(problem).render(schedule.config).text)
    return None
