"""Reads MLGO's log format by size, as its own readers do."""

import json

import numpy as np

TYPES = {"float": "<f4", "double": "<f8", "int64_t": "<i8"}


def read_log(path):
    """For each context, its observations, each with the score under its name."""
    contexts = {}
    with path.open("rb") as file:
        header = json.loads(file.readline())

        def tensors(specs):
            kinds = [np.dtype(TYPES[spec["type"]]) for spec in specs]
            values = [np.frombuffer(file.read(kind.itemsize), kind).item() for kind in kinds]
            assert file.read(1) == b"\n"
            return dict(zip((spec["name"] for spec in specs), values, strict=True))

        for event in map(json.loads, iter(file.readline, b"")):
            if "context" in event:
                rows = contexts.setdefault(event["context"], [])
                continue
            assert event == {"observation": len(rows)}
            features = tensors(header["features"])
            assert json.loads(file.readline()) == {"outcome": len(rows)}
            rows.append(features | tensors([header["score"]]))
    return contexts
