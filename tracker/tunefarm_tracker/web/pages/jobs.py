"""The list of jobs, and each job's page. All the times of one job are on one scale."""

import asyncio
import contextlib
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tunefarm.core.errors import TunefarmError
from tunefarm.core.explanation import Failures
from tunefarm.core.reports import ENDED_STATES, JobInfo, ScheduleInfo, TrialInfo
from tunefarm.core.target import Problem
from tunefarm.core.trial import Outcome, on_scale
from tunefarm.explaining.trials import grouped_failures
from tunefarm.kernels.range_space import RangeSpace
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.store.queries import job_insights
from tunefarm_tracker.store.queries.job_insights import JobTimes
from tunefarm_tracker.store.tables import artifacts, entries, jobs, trials
from tunefarm_tracker.store.tables.entries import Entry
from tunefarm_tracker.web import charts
from tunefarm_tracker.web.reading import PageReader
from tunefarm_tracker.web.rendering import number_in, render
from tunefarm_tracker.workers import tasks

_JOBS, _TRIALS = 20, 50
_DOTS, _SPARKLINE_TRIALS = 800, 64
_VISIBLE_RISE = 1.05


class JobPages:
    def __init__(self, context: TrackerContext, running: Jobs, read: PageReader) -> None:
        self._database, self._read, self._jobs = context.database, read, running

    async def listing(self, request: Request) -> Response:
        page = await self._read(jobs.page, before := number_in(request, "before"), _JOBS)
        if before is not None and not page:
            return RedirectResponse("/jobs")
        rows = []
        for _, stored in page:
            # Until the final round the best time comes from the trials, so the list reads those that the page does.
            limit = _SPARKLINE_TRIALS if stored.state == "done" else _DOTS
            info, times = await self._with_times(self._jobs.annotate(stored), limit)
            rows.append((info, times.verifies, charts.tuning_curve(times, _final_us(info), detailed=False)))
        more = page[-1][0] if len(page) == _JOBS and page[-1][0] > 1 else None
        return render("jobs.html", rows=rows, more=more, trouble=self._database.trouble)

    async def job(self, request: Request) -> Response:
        info, times = await self._with_times(await self._jobs.describe(job := request.path_params["job"]), _DOTS)
        page = await self._read(trials.page, job, after := number_in(request, "after"), _TRIALS + 1)
        problem = await self._read(job_insights.problem_of, job)
        cached = await self._cached(problem) if problem else None
        own = cached if cached and info.state == "done" and _same_kernel(cached.describe(), info.best) else None
        return render(
            "job.html",
            job=info,
            live=info.state not in ENDED_STATES,
            times=times,
            sampled=sum(info.outcomes.values()) > _DOTS,
            chart=charts.tuning_curve(times, _final_us(info), detailed=True),
            lead_lost=any(one.latency_us * _VISIBLE_RISE < (_final_us(info) or 0) for one in times.trials),
            failures=[group for outcome in info.outcomes for group in await self._failures(info, outcome)],
            trials=await self._on_scale(dict(page[:_TRIALS]), times),
            after=after,
            more=page[_TRIALS - 1][0] if page[_TRIALS:] else None,
            key=cached and cached.problem.key,
            cached=cached and cached.describe(),
            is_own=bool(own),
            source=await self._source(problem, info, own) if problem else None,
            trouble=self._database.trouble,
        )

    async def _with_times(self, info: JobInfo, limit: int) -> tuple[JobInfo, JobTimes]:
        """Until a job has had its final round, its best is the trial that is fastest on the job's scale."""
        times, best = await self._read(job_insights.times, info, limit), info.best
        if info.state == "done" or not (best and best.latency_us and times.trials):
            return info, times
        fastest = min(times.trials, key=lambda one: one.latency_us)
        config = await self._read(job_insights.config_of, fastest.id)
        best = replace(
            best,
            config=config or best.config,
            latency_us=fastest.latency_us,
            gflops=best.gflops and best.gflops * best.latency_us / fastest.latency_us,
            default_latency_us=times.default_us,
        )
        return replace(info, best=best), times

    async def _on_scale(self, page: dict[int, TrialInfo], times: JobTimes) -> list[tuple[TrialInfo, float | None]]:
        baselines = await self._read(job_insights.baselines, page)
        return [
            (one, one.latency_us and on_scale(one.latency_us, baselines.get(number), times.default_us))
            for number, one in page.items()
        ]

    async def _cached(self, problem: Problem) -> Entry | None:
        """Returns the entry that the workload's page in the cache shows."""
        found = await self._read(entries.find, problem)
        key = (found.problem if found else problem).key
        return (await self._read(entries.fastest_of, [key])).get(key)

    async def _source(self, problem: Problem, info: JobInfo, own: Entry | None) -> str | None:
        """An earlier template version's source cannot be rendered again, but its cache entry has it."""
        if own and not problem.workload.recorded:
            return (await self._read(artifacts.load, own.source_digest) or b"").decode() or None
        return await asyncio.to_thread(_rendered, problem, info.best)

    async def _failures(self, info: JobInfo, outcome: str) -> list[Failures]:
        """Groups a job's failures. Those beyond the ones that are read form a group, so that the counts add up."""
        read = [] if outcome == Outcome.OK else await self._read(job_insights.failures, info.job or "", outcome)
        groups, unread = grouped_failures(read), info.outcomes[outcome] - len(read)
        if read and unread > 0:
            message = f"Only {len(read)} are grouped by their messages. `tunefarm trials {info.job}` lists all."
            groups.append(Failures(outcome=outcome, count=unread, message=message))
        return groups


def _final_us(info: JobInfo) -> float | None:
    return info.best.latency_us if info.best and info.state == "done" else None


def _same_kernel(one: ScheduleInfo, other: ScheduleInfo | None) -> bool:
    def kernel(info: ScheduleInfo) -> object:
        return info.template, info.config, info.range and (info.range.variants, info.range.table)

    return other is not None and kernel(one) == kernel(other)


def _rendered(problem: Problem, best: ScheduleInfo | None) -> str | None:
    """Returns the source of a job's best schedule or, with none, a user's own source as they sent it."""
    with contextlib.suppress(TunefarmError, KeyError):  # A template may have changed its knobs since.
        if best and not problem.workload.recorded:
            if best.range and isinstance(space := tasks.space_of(problem), RangeSpace):
                return space.join(best.range.variants, best.range.table).text
            return tasks.space_of(problem).render(best.config).text
    return problem.workload.to_spec().get("source")
