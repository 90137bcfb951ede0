"""Reads what an HTTP request carries: its body, and the API's fields, whether they come as JSON or in the URL."""

import asyncio
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from tunefarm.core.errors import InputError, suggestion

MAX_BODY_BYTES = 64 << 10
MAX_TEXT = 1024
BODY_S = 30.0
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_TRUTHS = {"": True, "true": True, "1": True, "false": False, "0": False}

Fields = Mapping[str, type]


async def read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body has more than {MAX_BODY_BYTES:,} bytes; send less")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_S):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the whole body did not come within {BODY_S:g} s; send it again") from None
    return bytes(body)


async def body_fields(request: Request, fields: Fields) -> dict[str, Any]:
    """Reads JSON under any content type, since `curl -d` calls it a form. A field that is null is left out."""
    if request.query_params:
        raise InputError("this route takes no parameters in its URL; give them as JSON in the body")
    body = await read_body(request)
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise InputError('the body is not a JSON object; send one such as {"workload": "matmul 128 768 768"}')
    _refuse_unknown("field", given, fields)
    return {name: _checked(name, value, fields[name]) for name, value in given.items() if value is not None}


def url_fields(request: Request, fields: Fields) -> dict[str, Any]:
    _refuse_unknown("parameter", request.query_params, fields)
    found = {}
    for name, text in request.query_params.multi_items():
        if name in found:
            raise InputError(f"{name} is given twice; give it once")
        found[name] = _checked(name, _from_text(text, fields[name]), fields[name])
    return found


def _refuse_unknown(what: str, names: Collection[str], fields: Fields) -> None:
    for name in names:
        if name not in fields:
            advice = f"this route takes {', '.join(fields) or 'none'}"
            raise InputError(f"there is no {what} {name[:80]!r}; {suggestion(name, fields) or advice}")


def _from_text(text: str, kind: type) -> object:
    if kind is bool:
        return _TRUTHS.get(text.lower(), text)
    if kind is not str and re.fullmatch(r"-?[0-9]{1,30}(\.[0-9]{1,30})?", text):
        return float(text) if "." in text else int(text)
    return text


def _checked(name: str, value: Any, kind: type) -> Any:
    if kind is int and isinstance(value, float) and value.is_integer():  # JSON has one kind of number.
        value = int(value)
    if type(value) not in ((int, float) if kind is float else (kind,)):
        shown = "a list or an object" if isinstance(value, list | dict) else json.dumps(value)[:80]
        raise InputError(f"{name} is {shown}; give {_KINDS[kind]}")
    if kind is str and len(value) > MAX_TEXT:
        raise InputError(f"{name} has more than {MAX_TEXT:,} characters; give less")
    if kind in (int, float) and not abs(value) < 2**63:
        raise InputError(f"{name} is out of range; give {_KINDS[kind]} of at most 18 digits")
    return value
