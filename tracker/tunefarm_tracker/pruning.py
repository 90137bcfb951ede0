"""Prunes the store in small batches. Each is whole in itself, so a prune may be cut short at any point."""

import math
import re
import time
from collections.abc import Awaitable, Callable

from tunefarm.core.errors import InputError
from tunefarm_tracker.fleet.leases import Member
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.queries import retention
from tunefarm_tracker.store.tables import artifacts, devices

_CALL_S = 30.0
_DEVICES_AT_ONCE = 16
_BYTES_AT_ONCE = 8 << 20
_TOKEN = re.compile(r"(trials|jobs):\d{0,18}|devices:|artifacts:[0-9a-f]{0,64}", re.ASCII)


class Pruner:
    """One call's part of a prune."""

    def __init__(
        self, database: Database, members: dict[str, Member], older_than_s: float | None, dry_run: bool
    ) -> None:
        if older_than_s is not None and not 0 <= older_than_s < math.inf:
            raise InputError(f"cannot prune what is older than {older_than_s} s; give an age of 0 or more")
        self._database, self._members, self._dry_run = database, members, dry_run
        self._by_age, self._before_unix_s = older_than_s is not None, time.time() - (older_than_s or 0)
        self._retention = retention.Retention(self._before_unix_s)
        self._awaited, self._awaited_stamp = set[str](), -1.0
        self.counts = dict.fromkeys(("trials", "jobs", "devices", "artifacts", "size_bytes"), 0)

    async def run(self, token: str) -> str:
        """Goes on from a token, and returns the next. With no age it runs to the end, as older clients ask once."""
        if token and not (_TOKEN.fullmatch(token) and self._by_age):
            raise InputError("the page token is not one that this tracker gave; prune again from the start")
        steps: dict[str, Callable[[str], Awaitable[str]]] = {
            "trials": self._trials,
            "jobs": self._jobs,
            "devices": self._devices,
            "artifacts": self._artifacts,
        }
        token = token or ("trials:" if self._by_age else "artifacts:")
        give_up = time.monotonic() + (_CALL_S if self._by_age else math.inf)
        while True:
            step, _, after = token.partition(":")
            if not (token := await steps[step](after)) or time.monotonic() > give_up:
                return token

    async def _trials(self, after: str) -> str:
        batch = await self._database.read_much(self._retention.old_trials, int(after or 0))
        if self._dry_run:
            self.counts["trials"] += len(batch.unneeded)
        elif batch.unneeded or batch.outliving:
            self.counts["trials"] += await self._database.write(retention.delete_trials, batch)
        return "jobs:" if batch.last is None else f"trials:{batch.last}"

    async def _jobs(self, after: str) -> str:
        old, last = await self._database.read_much(self._retention.old_jobs, int(after or 0))
        self.counts["jobs"] += len(old) if self._dry_run else await self._database.write(retention.delete_jobs, old)
        return "devices:" if last is None else f"jobs:{last}"

    async def _devices(self, _: str) -> str:
        """One that is drained or quarantined stays, since it would otherwise take work when it comes back."""
        known = list(self._members)
        for start in range(0, len(known), _DEVICES_AT_ONCE):
            members = filter(None, map(self._members.get, known[start : start + _DEVICES_AT_ONCE]))
            offline = [one.device.id for one in members if not one.session and one.state in ("offline", "unhealthy")]
            if not offline:
                continue
            if self._dry_run:
                unseen = await self._database.read(devices.unseen_since, offline, self._before_unix_s)
            else:
                unseen = await self._database.write(devices.remove_unseen, offline, self._before_unix_s)
                for device in unseen:
                    if device in self._members and not self._members[device].session:
                        del self._members[device]
            self.counts["devices"] += len(unseen)
        return "artifacts:"

    async def _artifacts(self, after: str) -> str:
        awaited, self._awaited_stamp = await self._database.read_much(artifacts.awaited, self._awaited_stamp)
        self._awaited |= awaited
        sizes, last = await self._database.read_much(artifacts.unused, after, retention.BATCH)
        for group in _groups({digest: size for digest, size in sizes.items() if digest not in self._awaited}):
            gone = (
                group
                if self._dry_run
                else await self._database.write(artifacts.delete_unused, group, self._awaited_stamp)
            )
            self.counts["artifacts"] += len(gone)
            self.counts["size_bytes"] += sum(sizes[digest] for digest in gone)
        return f"artifacts:{last}" if last else ""


def _groups(sizes: dict[str, int]) -> list[set[str]]:
    """A write takes as long as the bytes that it frees."""
    groups: dict[int, set[str]] = {}
    total = 0
    for digest, size in sizes.items():
        groups.setdefault((total := total + size) // _BYTES_AT_ONCE, set()).add(digest)
    return list(groups.values())
