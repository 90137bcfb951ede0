"""A loaded kernel, as users call it."""

import sys
import threading
from typing import Any

import numpy as np

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Binary
from tunefarm.core.workload import Argument, Array, Workload
from tunefarm.runtime.library import Library, aligned_bytes


class Kernel:
    """Call it as `kernel(a, b)` or `kernel(a, b, out=c)`, with numpy arrays or any DLPack tensors on the CPU.

    A bias and then a residual follow `b` if the epilogue has them. Several threads may call one kernel at once.
    """

    def __init__(self, workload: Workload, binary: Binary, schedule: ScheduleInfo) -> None:
        self.workload, self.schedule = workload, schedule
        *self._inputs, self._output = workload.arguments
        self._library, self._workspace_bytes = Library(binary), binary.entrypoint.workspace_bytes
        self._own = threading.local()

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """The output: `out` if it is given, else a new tensor of the first input's kind."""
        if len(inputs) != len(self._inputs):
            names = ", ".join(argument.name for argument in self._inputs)
            raise InputError(f"the kernel takes {names} and an optional out=, but got {len(inputs)} inputs")
        arrays = [_plain(_view(value, argument)) for value, argument in zip(inputs, self._inputs, strict=True)]
        result = np.empty(self._output.shape, self._output.dtype) if out is None else self._writable(out, arrays)
        if not hasattr(self._own, "workspace"):
            self._own.workspace = aligned_bytes(self._workspace_bytes)
        if status := self._library.bind([*arrays, result], self._own.workspace)():
            raise TunefarmError(f"the kernel returned {status}")
        return _like(inputs[0], result) if out is None else out

    def _writable(self, out: object, inputs: list[Array]) -> Array:
        array = _view(out, self._output)
        if not array.flags.carray:
            raise InputError("out must be contiguous, aligned and writable; pass such an array, or leave it out")
        for other in inputs:
            if np.may_share_memory(array, other):
                raise InputError("out overlaps an input; pass an array of its own, or leave it out")
        return array

    def __repr__(self) -> str:
        return f"<Kernel {self.workload} for {self.schedule.target}, {self.schedule.match}>"


def _view(value: Any, argument: Argument) -> Array:
    try:
        array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"{argument.name} must be a numpy array or a DLPack tensor on the CPU ({error})") from None
    if array.shape != argument.shape or array.dtype != argument.dtype:
        raise InputError(
            f"{argument.name} is {array.dtype} {list(array.shape)}, but the kernel takes {argument.dtype} "
            f"{list(argument.shape)}; convert it, or load the kernel for that workload"
        )
    return array


def _plain(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _like(example: object, result: Array) -> Any:
    if isinstance(example, np.ndarray):
        return result
    framework = sys.modules.get(type(example).__module__.partition(".")[0])
    return framework.from_dlpack(result) if framework and hasattr(framework, "from_dlpack") else result
