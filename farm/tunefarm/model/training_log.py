"""Writes each trial with what the policies made of it, in the log format of LLVM's MLGO."""

import itertools
import json
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.model.specs import FORMATS, OWN_COLUMNS, Output, Tensor

_ANALYTIC, _MODEL_USED, _SCORE = (Tensor(*one) for one in zip(OWN_COLUMNS, ("float", "int64_t", "float"), strict=True))
_LARGEST = 1e30


@dataclass(frozen=True)
class Scores:
    """What the policies said of a schedule before it was measured."""

    analytic: float
    outputs: Mapping[str, float]
    """These are the model's outputs by name. There are none if no model took part."""


class TrainingLog:
    """A file has one header, so trials with other features go to FILE.1, FILE.2 and so on. Files are added to."""

    def __init__(self, path: Path) -> None:
        try:
            path.open("ab").close()
        except OSError as error:
            raise InputError(f"cannot write the training log {path} ({error.strerror}); name another file") from None
        self._path = path
        self._files: dict[bytes, Path] = {}
        self._contexts: dict[Path, str] = {}
        self._counts: dict[str, dict[Path, int]] = {}

    def add(
        self,
        context: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Output],
        features: Mapping[str, float],
        scores: Scores,
        latency_us: float | None,
    ) -> None:
        """With no model the analytic policy decides, so its score is the decision too, and extra outputs are NaN."""
        decision, *extras = [Tensor(one.logging_name, one.tensor.type) for one in outputs]
        predictions = [scores.outputs.get(one.tensor.name, math.nan) for one in outputs]
        tensors = [*inputs, *extras, _MODEL_USED, _ANALYTIC, decision]
        values = [features.get(tensor.name, 0.0) for tensor in inputs]
        values += [
            *predictions[1:],
            bool(scores.outputs),
            scores.analytic,
            predictions[0] if scores.outputs else scores.analytic,
        ]
        path = self._file(_line(features=[tensor.to_json() for tensor in tensors], score=_SCORE.to_json()))
        counts = self._counts.setdefault(context, {})
        number = counts.get(path, 0)
        record = [
            _line(context=context) if self._contexts.get(path) != context else b"",
            *(_line(observation=number), *map(_raw, tensors, values), b"\n"),
            *(_line(outcome=number), _raw(_SCORE, 1e6 / latency_us if latency_us else 0.0), b"\n"),
        ]
        _append(path, b"".join(record))
        counts[path], self._contexts[path] = number + 1, context

    def end(self, context: str) -> None:
        self._counts.pop(context, None)

    def _file(self, header: bytes) -> Path:
        known = self._files.get(header)
        if known and known.exists() and known.stat().st_size:
            return known
        for number in itertools.count():
            path = Path(f"{self._path}.{number}") if number else self._path
            with path.open("a+b") as file:
                file.seek(0)
                start = file.read(len(header))
            if start in (b"", header):
                break
        _append(path, b"" if start else header)
        self._files = {**{other: own for other, own in self._files.items() if own != path}, header: path}
        self._contexts.pop(path, None)
        return path


def _append(path: Path, content: bytes) -> None:
    """The format is read by size, so a record that does not fit is taken back."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        if file.write(content) != len(content):
            file.truncate(size)
            raise OSError(f"{path} has no room to grow")


def _line(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _raw(tensor: Tensor, value: float) -> bytes:
    code = FORMATS[tensor.type]
    if code in "fd":
        return struct.pack(f"<{code}", math.copysign(_LARGEST, value) if abs(value) > _LARGEST else value)
    limits = np.iinfo(tensor.type.removesuffix("_t"))
    return struct.pack(f"<{code}", min(max(round(value), limits.min), limits.max))
