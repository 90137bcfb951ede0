"""Canonical JSON and the digests made from it. Stored data depends on these bytes, so golden tests pin them."""

import hashlib
import json

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)


def canonical_json(value: object) -> str:
    return _ENCODER.encode(value)


def digest_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_json(value: object) -> str:
    return digest_bytes(canonical_json(value).encode())
