"""The pages about the cache: its list and search, each entry, and its download."""

import itertools
import re
from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response

from tunefarm.core.errors import CacheMissError
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.formats.exports.writing import ExportedKernel
from tunefarm.wire.messages import storable
from tunefarm_tracker.cache.explainer import explain
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.store.queries import import_listings, listings
from tunefarm_tracker.store.tables import entries, problems
from tunefarm_tracker.store.tables.entries import Entry
from tunefarm_tracker.web import charts, downloads
from tunefarm_tracker.web.cache_search import CacheSearch
from tunefarm_tracker.web.pages.imports import imported_schedules, imported_trials
from tunefarm_tracker.web.reading import PageReader
from tunefarm_tracker.web.rendering import number_in, render
from tunefarm_tracker.web.roofline_chart import PlacedKernel, roofline

_ROWS = 50
_IMPORTS = {"schedules": imported_schedules, "trials": imported_trials}


class CachePages:
    def __init__(self, context: TrackerContext, read: PageReader) -> None:
        self._context, self._read, self._search = context, read, CacheSearch(read)

    async def listing(self, request: Request) -> Response:
        if page := _IMPORTS.get(request.query_params.get("imported", "")):
            return await page(request, self._read)
        asked, start = request.query_params.get("q", "")[:200].strip(), number_in(request, "from") or 0
        total = await self._read(listings.count)
        how, searched = await self._search.find(asked) if asked else ({}, None)
        matches = len(how) if asked else total
        start = start if start < matches else 0
        shown = (
            list(itertools.islice(how, start, start + _ROWS))
            if asked
            else await self._read(listings.newest, start, _ROWS)
        )
        found = await self._read(entries.fastest_of, shown)
        rows = [(key, found[key].describe(), how.get(key, "")) for key in shown if key in found]
        more = start + _ROWS if start + _ROWS < matches else None
        return render("cache.html", rows=rows, asked=asked, matches=matches, total=total, searched=searched, more=more)

    async def entry(self, request: Request) -> Response:
        if (entry := await self._entry(request)) is None:
            return await self._missing(request)
        facts = await explain(self._context, entry.problem, entry.describe(), entry, may_compile=False)
        placed, whole, workload = PlacedKernel.of(entry), facts.schedule.range, entry.problem.workload
        return render(
            "entry.html",
            key=entry.problem.key,
            facts=facts,
            workload=workload,
            narrow=workload if isinstance(workload, Contraction) and workload.weights else None,
            importer=await self._read(import_listings.importer_of, entry),
            chart=placed and roofline([placed], numbered=False),
            variant_words=_by_variant(facts.words) if whole else (),
            speeds=charts.speed_by_size(whole) if whole else (),
        )

    async def download(self, request: Request) -> Response:
        if (entry := await self._entry(request)) is None:
            return await self._missing(request)
        build = None if entry.problem.workload.recorded else await self._context.cache.build_of(entry, [])
        if build is None:
            raise CacheMissError("this entry has no code to download")
        workload = entry.problem.workload.simplified() if entry.problem.workload.ranges else entry.problem.workload
        kernel = ExportedKernel(workload, entry.describe(), build.binary, build.source, build.compiler)
        return await downloads.zip_answer(kernel)

    async def _entry(self, request: Request) -> Entry | None:
        key = storable(request.path_params["key"])
        return (await self._read(entries.fastest_of, [key])).get(key)

    async def _missing(self, request: Request) -> Response:
        if (problem := await self._read(problems.find, storable(request.path_params["key"]))) is None:
            raise CacheMissError("the cache has no such entry")
        return render("missing_entry.html", 404, workload=str(problem.workload), target=problem.target.name)


def _by_variant(words: Sequence[str]) -> list[list[str]]:
    """Splits a range's description where each variant's begins."""
    return [part.splitlines() for part in re.split("(?m)^Variant [0-9]+: ", "\n".join(words))[1:]]
