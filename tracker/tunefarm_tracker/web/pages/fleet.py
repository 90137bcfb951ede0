"""The page about the devices, and about the tracker and its standby."""

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tunefarm.wire.channel import StoreDownError
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.fleet.leases import Member
from tunefarm_tracker.jobs.manager import Jobs
from tunefarm_tracker.store import lock
from tunefarm_tracker.store.tables import jobs
from tunefarm_tracker.web.reading import PageReader
from tunefarm_tracker.web.rendering import number_in, render

_DEVICES = 100


class FleetPage:
    def __init__(self, context: TrackerContext, running: Jobs, read: PageReader) -> None:
        self._scheduler, self._database = context.fleet.scheduler, context.database
        self._read, self._jobs = read, running

    async def show(self, request: Request) -> Response:
        embedded, start = self._jobs.embedded_host, number_in(request, "from") or 0
        # An embedded farm's devices are its own before their agents have ever run.
        own = {device.id: Member(device) for device in (embedded.agents if embedded else ())}
        known = (own | self._scheduler.members).values()
        online = {one for one in known if one.session or one.device.id in own}
        members = sorted(known, key=lambda one: (one not in online, one.device.target.name, one.device.id))
        if start and not members[start:]:
            return RedirectResponse("/")
        uses = {one: self._scheduler.utilisation_of(one) for one in members if one.session}
        rows = [
            (embedded.describe(one) if embedded else one.describe(), uses.get(one), one.lease and one.lease.queue)
            for one in members[start : start + _DEVICES]
        ]
        unfinished, standbys = await self._from_the_store()
        return render(
            "fleet.html",
            rows=rows,
            total=len(members),
            online=len(online),
            taking_work=sum(one.health.takes_work for one in online),
            busy=sum(bool(one.lease) for one in members),
            use=sum(uses.values()) / len(uses) if uses else None,
            unfinished=unfinished,
            paused=max(0, unfinished - len(self._jobs.running)),
            waiting=self._jobs.waiting_for_devices(),
            embedded=embedded,
            never_used=not self._scheduler.members,
            standbys=standbys,
            trouble=self._database.trouble,
            more=start + _DEVICES if members[start + _DEVICES :] else None,
        )

    async def _from_the_store(self) -> tuple[int, dict[str, bool] | None]:
        """Counts the unfinished jobs, and finds the standbys if there can be any. The page outlasts an outage."""
        try:
            standbys = await self._read(lock.standbys) if self._database.location.server else None
            return len(await self._read(jobs.unfinished)), standbys
        except StoreDownError:
            return len(self._jobs.running), None
