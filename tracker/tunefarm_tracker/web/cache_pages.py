"""The pages about the cache: a search, each entry, its download, and the roofline."""

import asyncio
import io
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from tunefarm.core.errors import CacheMissError
from tunefarm.core.wording import table_words
from tunefarm.explaining.limits import roofline_of
from tunefarm.formats.export import ExportedKernel, write_export
from tunefarm.wire.messages import storable
from tunefarm_tracker.cache.explainer import explain
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.store import entries
from tunefarm_tracker.store.entries import Entry
from tunefarm_tracker.web import charts
from tunefarm_tracker.web.rendering import number_in, render

_ROWS, _ROOFLINE_POINTS, _AT_ONCE = 50, 150, 500


class CachePages:
    def __init__(self, context: TrackerContext) -> None:
        self._context, self._read = context, context.database.read
        self._labels: dict[str, str] = {}
        """This caches each key's searchable text, which never changes and which SQL cannot compute."""
        self._labelling: asyncio.Future[None] | None = None

    async def search(self, request: Request) -> Response:
        asked, start = request.query_params.get("q", "")[:200], number_in(request, "from") or 0
        keys = everything = [key for key, _ in await self._read(entries.newest_first)]
        if self._labelling is None or self._labelling.done():  # Begun by the list, it is ready for the first search.
            self._labelling = asyncio.ensure_future(self._label(keys))
        if words := asked.lower().split():
            await asyncio.shield(self._labelling)
            await self._label(keys)
            words = [f" {word} " if word.isdecimal() else word for word in words]  # 64 is not to find 640.
            keys = [key for key in keys if all(word in self._labels.get(key, "") for word in words)]
        start = start if keys[start:] else 0
        found = await self._read(entries.fastest_of, shown := keys[start : start + _ROWS])
        rows = [(key, found[key].describe()) for key in shown if key in found]
        more = start + _ROWS if keys[start + _ROWS :] else None
        return render("cache.html", rows=rows, asked=asked, matches=len(keys), total=len(everything), more=more)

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
        headers = {"Content-Disposition": f'attachment; filename="{entry.entrypoint.symbol}.zip"'}
        return Response(await asyncio.to_thread(_zipped, kernel), headers=headers, media_type="application/zip")

    async def roofline(self, request: Request) -> Response:
        counts = Counter(target for _, target in await self._read(entries.newest_first))
        targets = [name for name, _ in counts.most_common() if not name.startswith("recording-")]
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

    async def _label(self, keys: list[str]) -> None:
        keys = [key for key in keys if key not in self._labels]
        for start in range(0, len(keys), _AT_ONCE):
            for key, entry in (
                await self._context.database.read_much(entries.fastest_of, keys[start : start + _AT_ONCE])
            ).items():
                workload, target = entry.problem.workload, entry.problem.target
                text = f"{workload} {target.name} {target.device_class} {entry.schedule.template}".lower()
                self._labels[key] = (
                    f" {text.replace('=', ' ')} {text} {' '.join(one.dtype for one in workload.arguments)} "
                )


def _roofline_points(found: list[Entry]) -> list[charts.RooflinePoint]:
    points = (charts.RooflinePoint(entry.problem.key, entry.problem.workload, entry.describe()) for entry in found)
    return [one for one in points if one.info.gflops and one.info.peak_gflops and one.info.memory_floor_us]


def _zipped(kernel: ExportedKernel) -> bytes:
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        write_export(folder, [kernel])
        for path in sorted(Path(folder).iterdir()):
            archive.write(path, path.name)
    return content.getvalue()
