"""Carries tuned schedules from one farm's cache to another's, through a file."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tunefarm.client.session import Session
from tunefarm.core.sharing import MAX_CHARACTERS_AT_ONCE, MAX_LINES_AT_ONCE, ImportState
from tunefarm.wire.channel import FAILOVER_S
from tunefarm_api.v1 import sharing_pb2
from tunefarm_api.v1.sharing_pb2_grpc import SharingStub

_WORK_S = 60.0
_POLL_S, _MAX_POLL_S = 0.5, 15.0
_PENDING = (ImportState.VERIFYING, ImportState.WAITING)


@dataclass(frozen=True)
class ImportedLine:
    line: int
    state: str
    message: str


class Sharing(Session):
    def export_lines(self) -> list[str]:
        return sorted(self.pages(SharingStub, "ExportSchedules", sharing_pb2.ExportSchedulesRequest()))

    def import_lines(self, lines: Mapping[int, str]) -> tuple[int, list[ImportedLine]]:
        """Takes lines by their numbers, and stores none unless all are sound. Returns how many were new."""
        batches = list(_batches(lines))
        for batch in batches[1:]:  # The first is checked as it is stored.
            self._send(batch, check_only=True)
        answers = [self._send(batch, check_only=False) for batch in batches]
        return sum(added for added, _ in answers), [one for _, found in answers for one in found]

    def await_verdicts(
        self, lines: Mapping[int, str], found: list[ImportedLine], progress: Callable[[int], object]
    ) -> list[ImportedLine]:
        """Waits while a device can take any of the lines, and tells `progress` how many are left.

        A line whose device has gone is given time, since agents take a moment to join a tracker that has taken over.
        """
        latest, told = {one.line: one for one in found}, 0
        left = {one.line: lines[one.line] for one in found if one.state == ImportState.VERIFYING}
        give_up = time.monotonic() + FAILOVER_S
        while left and time.monotonic() < give_up:
            if len(left) != told:
                progress(told := len(left))
            started = time.monotonic()
            for batch in _batches(left):
                latest |= {one.line: one for one in self._send(batch, check_only=True)[1]}
            if left := {number: text for number, text in left.items() if latest[number].state in _PENDING}:
                time.sleep(min(max(_POLL_S, 10 * (time.monotonic() - started)), _MAX_POLL_S))  # Asking is work too.
            if any(latest[number].state == ImportState.VERIFYING for number in left):
                give_up = time.monotonic() + FAILOVER_S
        return list(latest.values())

    def _send(self, lines: Mapping[int, str], check_only: bool) -> tuple[int, list[ImportedLine]]:
        request = sharing_pb2.ImportSchedulesRequest(check_only=check_only)
        for number, text in lines.items():
            request.lines.add(number=number, text=text)
        response = self.call(SharingStub, "ImportSchedules", request, _WORK_S)
        found = [ImportedLine(line, one.state, one.message) for line, one in zip(lines, response.items, strict=True)]
        return response.added, found


def _batches(lines: Mapping[int, str]) -> Iterator[dict[int, str]]:
    batch, characters = dict[int, str](), 0
    for number, text in lines.items():
        batch[number], characters = text, characters + len(text)
        if len(batch) == MAX_LINES_AT_ONCE or characters > MAX_CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = {}, 0
    if batch:
        yield batch
