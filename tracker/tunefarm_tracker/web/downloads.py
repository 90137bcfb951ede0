"""Exports as they are sent over HTTP."""

import asyncio
import contextlib
import heapq
import io
import itertools
import re
import tempfile
import zipfile
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import Path

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.formats.exports.writing import ExportedKernel, write_export

_LINES_AT_ONCE = 200
_MAX_NAME = 150
_SEND_S = 600.0
_FILE_MODE = 0o100644 << 16


def files_of(kernel: ExportedKernel) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        write_export(folder, [kernel])
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


async def zip_answer(kernel: ExportedKernel) -> Response:
    content = await asyncio.to_thread(lambda: _zipped(files_of(kernel)))
    return attachment(f"{_file_name(kernel)}.zip", content, "application/zip")


def _file_name(kernel: ExportedKernel) -> str:
    """Names the workload and the target. A user's kernel goes by its function's name, and not by its job file's."""
    workload = kernel.workload
    words = f"{workload.kernel} {workload.sizes}" if isinstance(workload, CustomKernel) else kernel.schedule.workload
    name = "-".join(re.findall("[A-Za-z0-9_]+", words.replace("..", "to")))
    return f"{name[:_MAX_NAME]}-{kernel.schedule.target}"


def attachment(name: str, content: bytes, media_type: str) -> Response:
    return Response(content, 200, {"Content-Disposition": f'attachment; filename="{name}"'}, media_type)


def _zipped(files: Mapping[str, bytes]) -> bytes:
    """It holds no times, so one kernel always gives the same bytes."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            (member := zipfile.ZipInfo(name)).external_attr = _FILE_MODE
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return content.getvalue()


class SortedLines(StreamingResponse):
    """Merges sorted pages as they are sent, and calls `ended` however that ends."""

    def __init__(self, pages: Sequence[Sequence[str]], ended: Callable[[], object]) -> None:
        super().__init__(_chunks(heapq.merge(*pages)), media_type="application/jsonl")
        self._ended = ended

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(TimeoutError):  # The body then lacks its last chunk, which the caller sees.
                async with asyncio.timeout(_SEND_S):
                    await super().__call__(scope, receive, send)
        finally:
            self._ended()


async def _chunks(lines: Iterable[str]) -> AsyncIterator[str]:
    rest = iter(lines)
    while chunk := "".join(f"{line}\n" for line in itertools.islice(rest, _LINES_AT_ONCE)):
        yield chunk
        await asyncio.sleep(0)
