"""The only process of the check that has a context on the GPU. It verifies and times with the agent's own code."""

import ctypes
import functools
import importlib.util
import json
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tunefarm.core.errors import TunefarmError
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.target import WARM, Problem
from tunefarm.core.workload import Workload
from tunefarm.gpu_check.protocol import REPLY_MARK, read_binary
from tunefarm_agent.gpu.bench import GpuBench, range_bench
from tunefarm_agent.gpu.monitor import BusyError, IfBusy
from tunefarm_agent.gpu.session import GpuSession
from tunefarm_agent.timing import Timer

Data = Mapping[str, Any]
_PR_SET_PDEATHSIG = 1


class RequestHandler:
    """A request names one of its public methods, and gives the arguments."""

    _session: GpuSession
    _bench: GpuBench | None = None

    def start(self, ordinal: int, if_busy: str, guard_bytes: int) -> None:
        self._session, self._guard_bytes, self._timer = GpuSession(ordinal, IfBusy(if_busy)), guard_bytes, Timer()

    def cublas_version(self) -> str | None:
        return self._session.cublas.name.split()[-1] if self._session.cublas else None

    def verify(self, workload: Data, binary: Data) -> str | None:
        if (asked := workload_from_spec(workload)).ranges:
            failure = range_bench(asked, self._timer, self._session, WARM).failure(read_binary(binary))
            return failure.message if failure else None
        return self._bench_for(workload).check(read_binary(binary))

    def measure(self, workload: Data, binary: Data, baseline: Data) -> Data:
        bench = self._bench_for(workload)
        self._session.monitor.survey()
        return asdict(bench.measure(read_binary(binary), read_binary(baseline)))

    def race(self, workload: Data, binaries: Sequence[Data], probe: Data, with_pytorch: bool) -> Data:
        bench, library = self._bench_for(workload), None
        if with_pytorch and isinstance(bench.workload, Attention):
            from tunefarm.gpu_check.pytorch_attention import attention_library

            library = attention_library(bench.workload, self._session.gpu.ordinal)
        return asdict(bench.race(list(map(read_binary, binaries)), read_binary(probe), library=library))

    def pytorch_skip_reason(self) -> str | None:
        """Says why PyTorch cannot use this GPU, if it cannot."""
        if not importlib.util.find_spec("torch"):
            return "PyTorch is not installed"
        import torch

        if not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} sees no GPU"
        try:
            torch.ones(1, device=f"cuda:{self._session.gpu.ordinal}").add(1).item()
        except RuntimeError as error:
            return f"PyTorch {torch.__version__} does not run on this GPU ({str(error).strip().splitlines()[0]})"
        return None

    def backend_fault(self) -> None:
        from tunefarm.gpu_check.pytorch_backend import check

        check(f"cuda:{self._session.gpu.ordinal}", self._session.gpu.target, self._new_bench)

    def capture_fault(self) -> str | None:
        from tunefarm.gpu_check.pytorch_capture import check_capture

        return check_capture(self._session.gpu.ordinal)

    def onnx_runtime_skip_reason(self) -> str | None:
        """Says why an export cannot be tried on this GPU, if it cannot."""
        if missing := [name for name in ("onnx", "onnxruntime") if not importlib.util.find_spec(name)]:
            return f"{missing[0]} is not installed"
        import onnxruntime

        able = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        return None if able else "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu"

    def onnx_runtime_fault(self) -> None:
        from tunefarm.gpu_check.onnx_runtime import check

        check(self._session.gpu.target, self._session.gpu.ordinal)

    def _bench_for(self, spec: Data) -> GpuBench:
        workload = workload_from_spec(spec)
        if not (self._bench and self._bench.workload == workload):
            self._bench = None  # Its memory goes first.
            self._bench = self._new_bench(workload)
        return self._bench

    def _new_bench(self, workload: Workload) -> GpuBench:
        timing = Problem(workload, self._session.gpu.target).timing
        return GpuBench(workload, self._timer, self._session, timing, self._guard_bytes)


def _answer(call: Callable[[], object]) -> Data:
    """Any other error ends the process, and the check reports its last words."""
    try:
        return {"result": call()}
    except BusyError as error:
        return {"busy": str(error)}
    except TunefarmError as error:
        return {"error": str(error)}


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # A hung kernel must not outlive a killed check.
    handler = RequestHandler()
    for request in map(json.loads, sys.stdin):
        reply = _answer(functools.partial(getattr(handler, request.pop("call")), **request))
        print(f"\n{REPLY_MARK}{json.dumps(reply)}", flush=True)


if __name__ == "__main__":
    main()
