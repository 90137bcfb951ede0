"""Ends a job: the fastest trials, the default and the cached incumbent are timed again, in turns, on one device."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.errors import TunefarmError
from tunefarm.core.schedule import Build, Config, Schedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement, Observation, Outcome
from tunefarm.core.wording import summary
from tunefarm.search.finals import MAX_FINALISTS, choose_winner, paired_latency_us
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.rounds import Round, Rounds
from tunefarm_tracker.store.tables import entries, imported_schedules, jobs, trials
from tunefarm_tracker.store.tables.jobs import JobSpec
from tunefarm_tracker.workers import tasks

_MAY_PASS = (Outcome.COMPILE_TIMEOUT, Outcome.RUN_TIMEOUT, Outcome.LOST)
"""A busy host can cause these, so the next import tries again."""


@dataclass(frozen=True)
class Ending:
    """What a job brings to its final round."""

    spec: JobSpec
    problem: Problem
    promising: Sequence[Config]
    notes: list[str]
    rounds: Rounds
    history: Sequence[Observation] = ()
    built: Mapping[Schedule, Build] = field(default_factory=dict)

    async def build(self, context: TrackerContext, schedule: Schedule) -> Build | Measurement:
        return self.built.get(schedule) or await context.workers.run(tasks.build, self.problem, schedule.config)

    def trials_of(self, configs: Mapping[int, Config]) -> dict[int, Observation]:
        return {number: one for number, config in configs.items() for one in self.history if one.config == config}

    def conditions(self, finished: Round, winner: Measurement) -> dict[str, str]:
        """Returns the figure that says what slowed the winner, if anything did. A disturbed round gets a note too."""
        causes = [winner.message[:200]] if winner.message else []
        if finished.slowdown:
            slower = f"{finished.slowdown:.1f} times as long as the trials"
            causes.append(f"timed in a disturbed round, which took {slower}")
            self.notes.append(
                f"each try at the final round took {slower} or more, so the host may be busy and the times too high; "
                "--remeasure takes them again"
            )
        return {"conditions": "; ".join(causes)} if causes else {}


async def run_final_round(context: TrackerContext, ending: Ending) -> None:
    """Puts the winner in the cache and marks the job done, in one transaction."""
    spec, problem, notes = ending.spec, ending.problem, ending.notes
    space = tasks.space_of(problem)
    default = space.schedule(space.default())
    fastest = list(map(space.schedule, ending.promising[:MAX_FINALISTS]))
    schedules = list(dict.fromkeys([default, *fastest] if space.has_baseline else fastest))
    builds = await asyncio.gather(*(ending.build(context, one) for one in schedules))
    contenders = [(one, build) for one, build in zip(schedules, builds, strict=True) if isinstance(build, Build)]
    entry = await context.database.read(entries.find, problem)
    kept = await context.cache.build_of(entry, notes) if entry else None
    if entry and kept:
        contenders.insert(0, (entry.schedule, kept))
    # Equal binaries run once, under the number of the first.
    digests = [build.binary.identity for _, build in contenders]
    binaries = {digests.index(build.binary.identity): build.binary for _, build in contenders}
    own_default = next((build.binary for one, build in contenders if one == default and space.has_baseline), None)
    default_number = digests.index(own_default.identity) if own_default else None
    reference = problem.workload.reference if isinstance(problem.workload, CustomKernel) else None
    baseline = own_default if problem.workload.judged_by_default else None
    tried = ending.trials_of({number: contenders[number][0].config for number in binaries})
    finished = await ending.rounds.run(binaries, tried, baseline=baseline)
    report, results = finished.report, {number: finished.report.results[number] for number in binaries}
    samples_us = {number: result.samples_us for number, result in results.items() if result.samples_us}
    if spec.verifies:
        own = builds[schedules.index(fastest[0])]
        result = results[digests.index(own.binary.identity)] if isinstance(own, Build) else own
        await require_sound(context, spec, finished.device, [result])
    if entry and kept and results[0].outcome is Outcome.RUN_TIMEOUT:
        notes.append("the cached kernel passed --run-timeout, so it could not be compared, and stays")
        await context.database.write(finish, spec, entry, finished.device, "; ".join(notes))
        return
    if kept and 0 not in samples_us:
        notes.append(f"the cached kernel now fails ({results[0].outcome}: {summary(results[0].message)})")
        if entry and problem.workload.custom:  # The winner's entry will not take its place.
            await context.database.write(entries.reject, entry, finished.device)
    if not samples_us:
        reason = next((f"{one.outcome}: {summary(one.message)}" for one in results.values()), "none compiled")
        raise TunefarmError(f"no finalist passed the final round ({reason})")
    winner = choose_winner(samples_us, 0 if kept and not spec.budget.remeasure else None, default_number)
    default_us = None if default_number is None else paired_latency_us(results[default_number], results[winner])
    figures: dict[str, object] = {
        "latency_us": results[winner].latency_us,
        "default_latency_us": default_us,
        "library_latency_us": report.library.latency_us if report.library else None,
        "library": report.library_name[:80] or None,
        **await ending.rounds.limits(report, binaries[winner], results[winner], baseline),
    }
    figures |= {"reference": reference} if reference else {}
    figures |= ending.conditions(finished, results[winner])
    if kept and winner == 0:
        notes.append("no new schedule beat the cached one by more than the noise")
    await context.database.write(
        store_winner, spec, problem, *contenders[winner], finished.device, figures, "; ".join(notes)
    )


async def require_sound(context: TrackerContext, spec: JobSpec, device: str, imported: Sequence[Measurement]) -> None:
    """Ends a job that verifies an imported schedule if that has failed, so that it leaves no entry."""
    if failed := next((one for one in imported if one.outcome is not Outcome.OK), None):
        message = f"the imported schedule fails here ({failed.outcome}: {summary(failed.message)})"
        if failed.outcome not in _MAY_PASS:
            await context.database.write(imported_schedules.judge, spec.id, device, message)
        raise TunefarmError(message)


def store_winner(
    connection: Connection,
    spec: JobSpec,
    problem: Problem,
    schedule: Schedule,
    build: Build,
    device: str,
    figures: Mapping[str, object],
    message: str,
) -> None:
    if not jobs.update(connection, spec.id, message=message):
        return  # It was cancelled a moment ago.
    if spec.budget.remeasure:
        trials.supersede(connection, spec.id, problem)
    entry = entries.save(connection, problem, schedule, build, device, figures)
    finish(connection, spec, entry, device, message)


def finish(connection: Connection, spec: JobSpec, entry: entries.Entry, device: str, message: str) -> None:
    if jobs.finish(connection, spec.id, entry.describe(spec.workload), message) and spec.verifies:
        imported_schedules.judge(connection, spec.id, device)
