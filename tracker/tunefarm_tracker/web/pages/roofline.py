"""The page that places a target's kernels under its measured limits."""

import asyncio
from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response

from tunefarm.core.target import RECORDING, Problem
from tunefarm_tracker.store.queries import listings
from tunefarm_tracker.store.tables import entries
from tunefarm_tracker.store.tables.entries import Entry
from tunefarm_tracker.web.charts import Chart
from tunefarm_tracker.web.reading import PageReader
from tunefarm_tracker.web.rendering import render
from tunefarm_tracker.web.roofline_chart import PlacedKernel, roofline

_KERNELS = 150


class RooflinePage:
    def __init__(self, read: PageReader) -> None:
        self._read = read

    async def show(self, request: Request) -> Response:
        targets = [name for name in await self._read(listings.tuned_targets) if not name.startswith(f"{RECORDING}-")]
        asked = request.query_params.get("target", "")
        target = asked if asked in targets else next(iter(targets), "")
        latest = await self._read(entries.latest, target, _KERNELS)
        # A user's kernel may have several entries, and its page shows the fastest.
        fastest = await self._read(
            entries.fastest_of, [one.problem.key for one in latest if one.problem.workload.custom]
        )
        found = list({one.problem.key: fastest.get(one.problem.key, one) for one in latest}.values())
        panels = await asyncio.to_thread(_panels, found)
        return render(
            "roofline.html",
            targets=targets,
            target=target,
            panels=panels,
            left_out=len(found) - sum(len(kernels) for _, _, kernels in panels),
            limit=_KERNELS if len(latest) == _KERNELS else None,
        )


def _panels(found: Sequence[Entry]) -> list[tuple[str, Chart, list[PlacedKernel]]]:
    groups: dict[str, list[PlacedKernel]] = {}
    for one in filter(None, map(PlacedKernel.of, found)):
        groups.setdefault(_peak_name(one.entry.problem), []).append(one)
    return [(name, roofline(own, numbered=True), own) for name, own in sorted(groups.items())]


def _peak_name(problem: Problem) -> str:
    """Kernels that agree in this share a peak, and so a chart."""
    workload = problem.workload
    if problem.target.kind.accelerator:
        return f"{workload.arithmetic} arithmetic, L2 {problem.timing}"
    return f"{workload.threads} thread{'s' if workload.threads > 1 else ''}"
