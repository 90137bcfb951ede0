"""Runs sites and whole models in ONNX Runtime, with our operators and without, and keeps those that are faster."""

import functools
import math
import statistics
import textwrap
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state

from tunefarm.core.dtypes import STORAGE
from tunefarm.core.operators.convolution.workload import Convolution
from tunefarm.core.workload import Array
from tunefarm.formats.onnx.graphs import all_graphs
from tunefarm.formats.onnx.reading import Point
from tunefarm.formats.onnx_export import LIBRARY
from tunefarm.formats.onnx_export.calls import Call
from tunefarm.formats.onnx_export.extracting import Extract, random_input
from tunefarm.formats.onnx_export.formulas import shape_at
from tunefarm.formats.onnx_export.rewriting import Rewriter
from tunefarm.runtime.host import memory_bytes

SLOWER = "ONNX Runtime is as fast"
DIFFERS = "its results differ from ONNX Runtime's"
_MIN_SITE_SPEEDUP = 0.9
"""A kernel that is this close, alone, may still win in the model, where weights come from memory."""
_MIN_ROUNDS, _MAX_ROUNDS = 5, 200
_SITE_S, _MODEL_S, _FIRST_RUN_LIMIT_S = 0.1, 3.0, 300.0
_MAX_POINTS = 3
_RACED = "raced.onnx"
_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 0.05
"""Beside quantized weights, ONNX Runtime may round the activations to 8 bits."""
_COPIES_OF_WEIGHTS = 8
"""A race holds three sessions with two copies of each weight, the original's, and the files in memory."""
_ERRORS: tuple[type[Exception], ...] = (RuntimeError, ValueError, TypeError)
_ERRORS += tuple(  # ONNX Runtime's own have no common base.
    one for one in vars(onnxruntime_pybind11_state).values() if isinstance(one, type) and issubclass(one, Exception)
)
_Run = Callable[[], Sequence[Any]]


class Comparison:
    def __init__(self, model: onnx.ModelProto, rewriter: Rewriter, folder: Path, threads: int) -> None:
        """The folder holds the library, and any data file of the model's."""
        self._model, self._rewriter, self._folder, self._threads = model, rewriter, folder, threads
        kinds = {node.op_type.lower() for graph in all_graphs(model.graph) for node in graph.node}
        self._is_quantized = any("quantize" in kind or "nbits" in kind for kind in kinds)

    def refusals(self, operators: Mapping[str, Sequence[Call]], points: Sequence[Point]) -> dict[Call, str]:
        """The calls that had better stay with ONNX Runtime, each with the reason."""
        refused, speed_ups = dict[Call, str](), dict[Call, float]()
        for calls in operators.values():
            outcome = self._race_site(calls[0])
            if isinstance(outcome, str):
                refused |= dict.fromkeys(calls, outcome)
            else:
                speed_ups |= dict.fromkeys(calls, outcome)
        winners = tuple(call for call, speed_up in speed_ups.items() if speed_up > 1)
        candidates = [
            tuple(call for call, speed_up in speed_ups.items() if speed_up > _MIN_SITE_SPEEDUP),
            winners,
            tuple(call for call in winners if not isinstance(call.site.workload, Convolution)),
        ]
        best, reason = self._race_models([one for one in dict.fromkeys(candidates) if one], points) or (winners, SLOWER)
        return refused | {call: reason for call in speed_ups if call not in best}

    def _race_site(self, call: Call) -> float | str:
        """ONNX Runtime's time over ours, or the reason not to take the site. It is inf where that has no kernel."""
        ratios, result = [], call.site.result.origin
        for point in _raced([one for one in call.points if all(shape_at(one, result))]):
            extract = Extract(self._model, call, point)
            transposed = extract.kernel_layouts()
            try:
                theirs = functools.partial(self._session(extract.model({})).run, None, extract.feeds)
                (expected,) = theirs()
            except _ERRORS:
                return math.inf
            try:
                session = self._session(self._rewriter.rewrite(extract.model(transposed), [call], decomposed=True))
                found = (ours := functools.partial(session.run, None, extract.feeds_for(transposed)))()
            except _ERRORS as error:
                return f"ONNX Runtime does not run its operator ({self._cause(error)})"
            if not self._agree(found, [expected.transpose(transposed.get(result, range(expected.ndim)))], [call]):
                return DIFFERS
            ratios += _speed_ups([theirs, ours], _SITE_S)
        return statistics.geometric_mean(ratios)

    def _race_models(
        self, candidates: Sequence[tuple[Call, ...]], points: Sequence[Point]
    ) -> tuple[tuple[Call, ...], str] | None:
        """Returns the fastest set of calls, perhaps empty, and why others lost. None if random inputs cannot be run."""
        size_bytes = self._model.ByteSize() + sum(one.stat().st_size for one in self._folder.iterdir())
        if not candidates or _COPIES_OF_WEIGHTS * size_bytes > memory_bytes():
            return None
        try:
            original = self._session(self._rewriter.rewrite(self._model, ()))
            names = [one.name for one in original.get_inputs()]
            feeds = [
                {name: random_input(name, point.inference.tensors[name]) for name in names} for point in _raced(points)
            ]
            expected = [_run_with_timeout(original, own) for own in feeds]
        except _ERRORS:
            return None
        repeatable = self._agree(original.run(None, feeds[0]), expected[0], candidates[0])
        sessions: dict[tuple[Call, ...], Any] = {(): original}
        reason = SLOWER
        for calls in candidates:
            try:
                session = self._session(self._rewriter.rewrite(self._model, calls))
                found = [session.run(None, own) for own in feeds]
            except _ERRORS as error:
                reason = f"ONNX Runtime does not run the model with it ({self._cause(error)})"
                continue
            if repeatable and not all(self._agree(*pair, calls) for pair in zip(found, expected, strict=True)):
                reason = DIFFERS
            else:
                sessions[calls] = session
        return _fastest(sessions, feeds), reason

    def _agree(self, found: Sequence[Any], expected: Sequence[Any], calls: Sequence[Call]) -> bool:
        """Compares float outputs loosely, to find a misread graph. Indices may flip with the last bit."""
        epsilon = max(STORAGE[call.site.workload.arguments[-1].dtype].epsilon for call in calls)
        tolerance = max(_QUANTIZED_TOLERANCE if self._is_quantized else _TOLERANCE, 32 * epsilon)
        pairs = zip(found, expected, strict=True)
        floats = (pair for pair in pairs if isinstance(pair[1], np.ndarray) and pair[1].dtype.kind == "f")
        return all(_is_near(*pair, tolerance) for pair in floats)

    def _cause(self, error: Exception) -> str:
        return textwrap.shorten(str(error).rpartition(f"{self._folder / _RACED} failed:")[2], 200)

    def _session(self, model: onnx.ModelProto) -> Any:
        """Its threads rest between runs, or they would take the cores of the session that is timed next."""
        options, path = onnxruntime.SessionOptions(), self._folder / _RACED
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.register_custom_ops_library(str(self._folder / LIBRARY))
        path.write_bytes(model.SerializeToString())
        try:
            return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)
        finally:
            path.unlink()


def _raced(points: Sequence[Point]) -> list[Point]:
    """Picks a few points to time at. A range's far corners would take long, so its lowest and those inside serve."""
    by_size = sorted(points, key=lambda point: math.prod(max(1, size) for size in point.sizes.values()))
    own = [point for point in by_size if not point.is_corner or point is by_size[0]]
    own = own if own[1:] else by_size
    return list(dict.fromkeys(own[step * (len(own) - 1) // (_MAX_POINTS - 1)] for step in range(_MAX_POINTS)))


def _run_with_timeout(session: Any, feeds: Mapping[str, Array]) -> Any:
    """On made-up inputs, a `Loop` need not end."""
    options = onnxruntime.RunOptions()
    timer = threading.Timer(_FIRST_RUN_LIMIT_S, setattr, (options, "terminate", True))
    timer.start()
    try:
        return session.run(None, feeds, options)
    finally:
        timer.cancel()


def _is_near(ours: Array, theirs: Array, tolerance: float) -> bool:
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (one[np.isfinite(theirs)].astype(np.float64) for one in (ours, theirs))
    return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs))


def _fastest(sessions: Mapping[tuple[Call, ...], Any], feeds: Sequence[Mapping[str, Array]]) -> tuple[Call, ...]:
    """Returns the calls whose session is fastest, by the geometric mean over the feeds. The first is the original."""
    by_feeds = [
        _speed_ups([functools.partial(one.run, None, own) for one in sessions.values()], _MODEL_S) for own in feeds
    ]
    means = [1.0, *map(statistics.geometric_mean, zip(*by_feeds, strict=True))]
    return list(sessions)[means.index(max(means))]


def _speed_ups(runs: Sequence[_Run], seconds: float) -> list[float]:
    """Returns each run's speedup over the first. They take turns, and a ratio within a round cancels drift."""
    rounds, give_up = list[list[float]](), time.monotonic() + seconds
    while runs[1:] and (len(rounds) < _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and time.monotonic() < give_up)):
        rounds.append([0.0] * len(runs))
        for number in range(len(runs))[:: -1 if len(rounds) % 2 else 1]:
            started = time.perf_counter()
            runs[number]()
            rounds[-1][number] = time.perf_counter() - started
    return [statistics.median(own[0] / own[number] for own in rounds) for number in range(1, len(runs))]
