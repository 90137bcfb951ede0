"""The cache's lists of what came from elsewhere: other farms' schedules, and recorded trials."""

from starlette.requests import Request
from starlette.responses import Response

from tunefarm.core.target import Problem
from tunefarm_tracker.store.queries import import_listings
from tunefarm_tracker.store.tables import entries
from tunefarm_tracker.web.reading import PageReader
from tunefarm_tracker.web.rendering import number_in, render

_SCHEDULES, _RECORDINGS = 50, 20


async def imported_schedules(request: Request, read: PageReader) -> Response:
    counts, state = await read(import_listings.count_schedules), request.query_params.get("state", "")
    state = state if state in counts else ""
    matches, start = counts.get(state, sum(counts.values())), number_in(request, "from") or 0
    start = start if start < matches else 0
    found = await read(import_listings.schedules, state, start, _SCHEDULES)
    keys = [Problem(one.problem.workload, one.problem.target).key for one in found]
    cached = await read(entries.fastest_of, keys)
    return render(
        "imported_schedules.html",
        rows=[(one, key if key in cached else None) for one, key in zip(found, keys, strict=True)],
        counts=counts,
        state=state,
        more=start + _SCHEDULES if start + _SCHEDULES < matches else None,
    )


async def imported_trials(request: Request, read: PageReader) -> Response:
    found = await read(import_listings.recordings, start := number_in(request, "from") or 0, _RECORDINGS + 1)
    if start and not found:
        found = await read(import_listings.recordings, start := 0, _RECORDINGS + 1)
    more = start + _RECORDINGS if found[_RECORDINGS:] else None
    return render("imported_trials.html", rows=found[:_RECORDINGS], more=more)
