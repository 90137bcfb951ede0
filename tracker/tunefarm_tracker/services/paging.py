"""Bounds on what one call may ask for: a page of a list, or a wait."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tunefarm.core.errors import InputError
from tunefarm_api.v1 import common_pb2

Item = TypeVar("Item")

_PAGE = 200


def size(page: common_pb2.Page) -> int:
    return min(page.size or _PAGE, _PAGE)


def number(page: common_pb2.Page) -> int | None:
    if page.token and not (page.token.isdecimal() and len(page.token) < 19):
        raise InputError("the page token is not one that this list gave out")
    return int(page.token) if page.token else None


def listing(
    rows: Sequence[tuple[int | str, Item]], page: common_pb2.Page, write: Callable[[Item], object]
) -> dict[str, Any]:
    token = str(rows[-1][0]) if len(rows) == size(page) else ""
    return {"items": [write(item) for _, item in rows], "next_page_token": token}


def wait_s(seconds: float, limit: float) -> float:
    return min(seconds, limit) if seconds > 0 else 0.0
