"""The API's answers: JSON as the commands print it, and errors with their statuses."""

import json
from collections.abc import Mapping

from starlette.responses import Response

from tunefarm.core.errors import TunefarmError
from tunefarm.wire.channel import status_code

_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "UNAVAILABLE": 503,
}
_CONFLICT = 409
_HEADERS_OF = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "5"}}
_MAX_MESSAGE = 1500


def json_answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value, indent=2) + "\n", status, headers, "application/json")


def error_answer(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_answer({"error": message[:_MAX_MESSAGE]}, status, {**_HEADERS_OF.get(status, {}), **(headers or {})})


def status_of(error: TunefarmError) -> int:
    """Follows the status that gRPC gives the error."""
    return _STATUSES.get(status_code(error).name, _CONFLICT)
