"""Checks on a real GPU, with no farm, that a CUDA graph can capture a compiled model and follows its weights."""

import gc
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.target import Problem
from tunefarm.core.workload import Workload
from tunefarm.kernels.backends import build_source, space_for
from tunefarm.pytorch.backend import CompiledGraph
from tunefarm.pytorch.provider import KernelProvider
from tunefarm.pytorch.state import backend_reports, refresh
from tunefarm.runtime.cuda.gpu import visible_gpus
from tunefarm.runtime.kernel import Kernel
from tunefarm.runtime.loader import Variant

_ROWS, _WIDTH, _DEPTH = 16, 32, 256


def check_capture(device: int) -> str | None:
    """What is wrong, or None. It calls `refresh`, so the process's other compiled models will plan again."""
    try:
        with torch.no_grad(), torch.cuda.device(device):
            return _first_fault(device)
    except Exception as error:  # noqa: BLE001 - a broken capture shows as many kinds of error, and each is a finding
        return f"capturing a CUDA graph failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _first_fault(device: int) -> str | None:
    model, provider = _new_model(device), _SplitKernels(device)
    fast = torch.compile(model, backend=lambda module, inputs: CompiledGraph(module, inputs, provider).run)
    x, graph = torch.randn(_ROWS, _DEPTH).half().cuda(device), torch.cuda.CUDAGraph()
    fast(x)
    if [use.status for use in backend_reports()[-1].kernels] != ["hit"] * 2:
        return "the model's two products did not both get a kernel"
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
        out = fast(x)

    def load() -> None:
        model.load_state_dict(_new_model(device).state_dict())

    def write_unseen() -> None:
        model.get_parameter("0.weight").data.neg_()
        refresh()
        gc.collect()
        torch.cuda.empty_cache()

    changes: dict[str, Callable[[], object]] = {
        "the capture": lambda: None,
        "a new input": x.normal_,
        "load_state_dict": load,
        "load_state_dict and a plain call": lambda: (load(), fast(x)),  # type: ignore[func-returns-value]
        "a write through .data and refresh()": write_unseen,
    }
    for name, change in changes.items():
        change()
        out.fill_(torch.nan)
        graph.replay()
        if not torch.allclose(out, model(x), atol=0.01, rtol=0.01):
            return f"a replayed CUDA graph differs from eager PyTorch after {name}"
    return None


def _new_model(device: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(_DEPTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH)).half().cuda(device)


class _SplitKernels(KernelProvider):
    """Builds each default schedule with a step short enough for split-K, so that a workspace is captured too."""

    def __init__(self, device: int) -> None:
        super().__init__(compare=False)
        self._target = visible_gpus()[device].target

    def kernels(self, workloads: Collection[Workload], device: torch.device) -> dict[Workload, Kernel]:
        return {workload: self._kernel(workload) for workload in workloads}

    def _kernel(self, workload: Workload) -> Kernel:
        space = space_for(Problem(workload, self._target))
        config = space.repair({**space.default(), "block_depth": 32, "split_depth": 2})
        names: dict[str, Any] = {"template": space.template, "workload": str(workload), "target": self._target.name}
        schedule = ScheduleInfo(
            match="predicted", verified=False, latency_us=None, origin="predicted", config=config, **names
        )
        return Kernel(workload, [Variant(build_source(self._target, space.render(config)).binary, schedule)])
