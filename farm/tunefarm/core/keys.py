"""Canonical JSON and the digests made from it. Stored data depends on these bytes, so golden tests pin them."""

import hashlib
import json
import math

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)


def canonical_json(value: object) -> str:
    return _ENCODER.encode(value)


def spelt_number(value: float | None) -> float | str | None:
    """JSON has no infinity or NaN, so those are the words inf, -inf and nan."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def digest_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_json(value: object) -> str:
    return digest_bytes(canonical_json(value).encode())
