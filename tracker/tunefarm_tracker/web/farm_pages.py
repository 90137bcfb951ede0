"""The pages about the fleet, the jobs and the cost model."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tunefarm.core.errors import TunefarmError
from tunefarm.core.explanation import Failures
from tunefarm.core.reports import ENDED_STATES, JobInfo
from tunefarm.core.target import Problem
from tunefarm.core.trial import Outcome
from tunefarm.explaining.trials import grouped_failures
from tunefarm.kernels.backends import outdated
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.store import artifacts, entries, insights, jobs, models, trials
from tunefarm_tracker.store.entries import Entry
from tunefarm_tracker.web import charts
from tunefarm_tracker.web.reading import PageReader
from tunefarm_tracker.web.rendering import number_in, render
from tunefarm_tracker.workers import tasks

_DEVICES, _JOBS, _TRIALS, _MODELS = 100, 20, 50, 400


class FarmPages:
    def __init__(self, context: TrackerContext, running: Jobs, read: PageReader) -> None:
        self._scheduler, self._read, self._jobs = context.fleet.scheduler, read, running

    async def fleet(self, request: Request) -> Response:
        members = sorted(
            self._scheduler.members.values(), key=lambda one: (not one.session, one.device.target.name, one.device.id)
        )
        uses, start = (
            {one: self._scheduler.utilisation_of(one) for one in members if one.session},
            number_in(request, "from") or 0,
        )
        if start and not members[start:]:
            return RedirectResponse("/")
        rows = [
            (one.describe(), uses.get(one), one.lease and one.lease.queue.claim.job)
            for one in members[start : start + _DEVICES]
        ]
        return render(
            "fleet.html",
            rows=rows,
            states=Counter(one.state for one in members),
            online=len(uses),
            use=sum(uses.values()) / max(1, len(uses)),
            running=len(self._jobs.running),
            more=start + _DEVICES if members[start + _DEVICES :] else None,
        )

    async def jobs(self, request: Request) -> Response:
        page = await self._read(jobs.page, before := number_in(request, "before"), _JOBS)
        if before is not None and not page:
            return RedirectResponse("/jobs")
        rows = [(self._jobs.annotate(info), await self._curve(info, 64, dots=False)) for _, info in page]
        return render("jobs.html", rows=rows, more=page[-1][0] if len(page) == _JOBS and page[-1][0] > 1 else None)

    async def job(self, request: Request) -> Response:
        info = await self._jobs.describe(job := request.path_params["job"])
        page = await self._read(trials.page, job, number_in(request, "after"), _TRIALS + 1)
        problem = await self._read(insights.job_problem, job)
        cached = await self._read(entries.find, problem) if problem else None
        return render(
            "job.html",
            job=info,
            live=info.state not in ENDED_STATES,
            chart=await self._curve(info, 400, dots=True),
            failures=[group for outcome in info.outcomes for group in await self._failures(info, outcome)],
            trials=[trial for _, trial in page[:_TRIALS]],
            more=page[_TRIALS - 1][0] if page[_TRIALS:] else None,
            entry=cached and cached.problem.key,
            source=await self._source(problem, info, cached) if problem else None,
        )

    async def model(self, request: Request) -> Response:
        stored = [info for _, info in await self._read(models.page, None, _MODELS)]
        # Of a template's latest version, the promoted model, or else the newest.
        stored.sort(key=lambda one: (one.template_version, one.state == "promoted", one.id))
        templates = {one.family: one for one in stored}
        largest = max(templates.values(), key=lambda one: one.trials, default=None)
        shown = templates.get(request.query_params.get("family", ""), largest)
        chart = shown and charts.predicted_against_measured(shown.report.predicted_us, shown.report.measured_us)
        notice = shown and outdated(shown.family, shown.template_version)
        return render("model.html", templates=sorted(templates), model=shown, chart=chart, notice=notice)

    async def _source(self, problem: Problem, info: JobInfo, cached: Entry | None) -> str | None:
        """An earlier template version's source cannot be rendered again, but its cache entry has it."""
        if cached and info.best and cached.schedule.config == info.best.config and not problem.workload.recorded:
            return (await self._read(artifacts.load, cached.source_digest) or b"").decode() or None
        return await asyncio.to_thread(_rendered, problem, info)

    async def _curve(self, info: JobInfo, limit: int, dots: bool) -> charts.Chart | None:
        return charts.best_so_far(
            await self._read(insights.job_times, info.job or "", limit), info.created_unix_s, info.spent_s, dots
        )

    async def _failures(self, info: JobInfo, outcome: str) -> list[Failures]:
        """Groups a job's failures. If there are more than are read, they form one group, so that its count is true."""
        read = [] if outcome == Outcome.OK else await self._read(insights.job_failures, info.job or "", outcome)
        groups = grouped_failures(read)
        return [replace(groups[0], count=info.outcomes[outcome])] if 0 < len(read) < info.outcomes[outcome] else groups


def _rendered(problem: Problem, info: JobInfo) -> str | None:
    """Returns the source of a job's best schedule or, with none, a user's own source as they sent it."""
    with contextlib.suppress(TunefarmError, KeyError):  # A template may have changed its knobs since.
        if info.best and not problem.workload.recorded:
            return tasks.space_of(problem).render(info.best.config).text
    return problem.workload.to_spec().get("source")
