"""Ties what a captured CUDA graph reads to that graph, and brings its packed weights up to date before each replay.

A replay runs none of the backend's code, and PyTorch has no hook for it, nor one for every `load_state_dict`. So once
a kernel has been captured, two methods of `torch.cuda.CUDAGraph` are wrapped.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class _GraphResources:
    alive: list[object] = field(default_factory=list)
    updates: list[Callable[[], object]] = field(default_factory=list)


_current_capture = [_GraphResources()]
"""What the graph under capture needs. The list has one item, since a process has one capture at a time."""


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def keep_alive(value: object) -> None:
    """Keeps the value for as long as the graph that is being captured lives."""
    _wrap_graphs()
    _current_capture[0].alive.append(value)


def before_each_replay(update: Callable[[], object]) -> None:
    """The graph that is being captured will call it, on the stream of the replay."""
    _wrap_graphs()
    _current_capture[0].updates.append(update)


@functools.cache
def _wrap_graphs() -> None:
    kind: Any = torch.cuda.CUDAGraph
    plain_capture_end, plain_replay = kind.capture_end, kind.replay

    @functools.wraps(plain_capture_end)
    def capture_end(graph: Any, *more: Any, **options: Any) -> Any:
        graph._tunefarm_needs, _current_capture[0] = _current_capture[0], _GraphResources()
        return plain_capture_end(graph, *more, **options)

    @functools.wraps(plain_replay)
    def replay(graph: Any, *more: Any, **options: Any) -> Any:
        if needs := getattr(graph, "_tunefarm_needs", None):
            for update in needs.updates:
                update()
        return plain_replay(graph, *more, **options)

    kind.capture_end, kind.replay = capture_end, replay
