"""The pages about the cache: a search, each entry, its download, and the roofline."""

from starlette.requests import Request
from starlette.responses import Response

from tunefarm.core.errors import CacheMissError
from tunefarm.core.wording import table_words
from tunefarm.explaining.limits import roofline_of
from tunefarm.formats.export import ExportedKernel
from tunefarm.wire.messages import storable
from tunefarm_tracker.cache.explainer import explain
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.store import entries, listings
from tunefarm_tracker.store.entries import Entry
from tunefarm_tracker.web import charts, downloads
from tunefarm_tracker.web.cache_search import CacheSearch
from tunefarm_tracker.web.reading import PageReader
from tunefarm_tracker.web.rendering import number_in, render

_ROWS, _ROOFLINE_POINTS = 50, 150


class CachePages:
    def __init__(self, context: TrackerContext, read: PageReader) -> None:
        self._context, self._read, self._search = context, read, CacheSearch(read)

    async def search(self, request: Request) -> Response:
        asked, start = request.query_params.get("q", "")[:200], number_in(request, "from") or 0
        total, words = await self._read(listings.count), asked.lower().split()
        keys, searched = await self._search.find(words) if words else ([], None)
        matches = len(keys) if words else total
        start = start if start < matches else 0
        shown = keys[start : start + _ROWS] if words else await self._read(listings.newest, start, _ROWS)
        found = await self._read(entries.fastest_of, shown)
        rows = [(key, found[key].describe()) for key in shown if key in found]
        more = start + _ROWS if start + _ROWS < matches else None
        return render("cache.html", rows=rows, asked=asked, matches=matches, total=total, searched=searched, more=more)

    async def entry(self, request: Request) -> Response:
        entry = await self._entry(request)
        facts = await explain(self._context, entry.problem, entry.describe(), entry, may_compile=False)
        points = _roofline_points([entry])
        chart, whole = charts.roofline(points)[0] if points else None, facts.schedule.range
        by_size = {"speeds": charts.speed_by_size(whole), "table": table_words(whole)} if whole else {}
        return render("entry.html", key=entry.problem.key, facts=facts, chart=chart, **by_size)

    async def download(self, request: Request) -> Response:
        entry = await self._entry(request)
        build = None if entry.problem.workload.recorded else await self._context.cache.build_of(entry, [])
        if build is None:
            raise CacheMissError("This entry has no code to download.")
        workload = entry.problem.workload.simplified() if entry.problem.workload.ranges else entry.problem.workload
        kernel = ExportedKernel(workload, entry.describe(), build.binary, build.source, build.compiler)
        return await downloads.zip_answer(kernel)

    async def roofline(self, request: Request) -> Response:
        targets = [name for name in await self._read(listings.tuned_targets) if not name.startswith("recording-")]
        asked = request.query_params.get("target", "")
        target, groups = asked if asked in targets else next(iter(targets), ""), dict[str, list[charts.RooflinePoint]]()
        found = await self._read(entries.latest, target, _ROOFLINE_POINTS)
        problems = {entry.problem.key: entry.problem for entry in found}
        for one in _roofline_points(found):  # Each group has a peak of its own.
            threads = one.workload.threads
            on_gpu = problems[one.key].target.kind.accelerator
            of_gpu = f"{one.workload.arguments[0].dtype}, L2 {one.info.timing}"
            groups.setdefault(of_gpu if on_gpu else f"{threads} thread{'s' if threads > 1 else ''}", []).append(one)
        panels = [
            (name, *charts.roofline(own), [(one, roofline_of(problems[one.key], one.info, ())) for one in own])
            for name, own in sorted(groups.items())
        ]
        return render("roofline.html", targets=targets, target=target, panels=panels)

    async def _entry(self, request: Request) -> Entry:
        key = storable(request.path_params["key"])
        if (entry := (await self._read(entries.fastest_of, [key])).get(key)) is None:
            raise CacheMissError("The cache has no such entry.")
        return entry


def _roofline_points(found: list[Entry]) -> list[charts.RooflinePoint]:
    points = (charts.RooflinePoint(entry.problem.key, entry.problem.workload, entry.describe()) for entry in found)
    return [one for one in points if one.info.gflops and one.info.peak_gflops and one.info.memory_floor_us]
