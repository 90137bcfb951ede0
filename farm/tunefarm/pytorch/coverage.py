"""Warns, once for each compiled model, if kernels do little of its arithmetic or some were not found."""

import inspect
import logging
import weakref
from collections import Counter
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch._dynamo import eval_frame

from tunefarm.pytorch.state import GraphReport

log = logging.getLogger("tunefarm")
_MIN_SHARE = 0.5
_MAX_NAMED = 8
_TALLY = "__tunefarm_tally__"


@dataclass
class _Totals:
    """One model's arithmetic over all its plans, since a later call may plan only one small graph."""

    flops: int = 0
    kernel_flops: int = 0
    warned: bool = False


_totals: weakref.WeakKeyDictionary[Any, _Totals] = weakref.WeakKeyDictionary()


def note(report: GraphReport, reasons: Counter[str], miss_reason: str) -> None:
    """Adds a graph to the model's call that is under way. `reasons` has the arithmetic that each keeps from kernels.

    Graph breaks divide a model, and PyTorch has no hook for the end of its call. So the tally is left among the
    variables of `torch.compile`'s own wrapper, and is judged when that returns and lets go of it.
    """
    frame = _model_frame()
    variables = frame.f_locals if frame else {}
    if _TALLY not in variables:
        variables[_TALLY] = handle = _Handle(_Tally(variables.get("self")))
        weakref.finalize(handle, handle.tally.conclude)
    tally = variables[_TALLY].tally
    tally.reports.append(report)
    tally.reasons += reasons
    tally.miss_reason = miss_reason or tally.miss_reason


class _Tally:
    """The graphs that were planned during one call of a model."""

    def __init__(self, model: object) -> None:
        self._model, self.miss_reason = model, ""
        self.reports: list[GraphReport] = []
        self.reasons = Counter[str]()

    def conclude(self) -> None:
        uses = {use.workload: use.status for report in self.reports for use in report.kernels}
        counts = Counter(uses.values())
        totals = _Totals() if self._model is None else _totals.setdefault(self._model, _Totals())
        totals.flops += sum(report.flops for report in self.reports)
        totals.kernel_flops += sum(report.kernel_flops for report in self.reports)
        share = totals.kernel_flops / totals.flops if totals.flops else 0.0
        message = (
            f"tunefarm runs {share:.0%} of this model's arithmetic on kernels "
            f"({counts['hit']} hits, {counts['miss']} misses, {counts['slower']} slower than PyTorch)"
        )
        missed = [workload for workload, status in uses.items() if status == "miss"]
        if (share >= _MIN_SHARE and not missed) or totals.warned:
            log.info("%s", message)
            return
        totals.warned = True
        main_reason = max(self.reasons, key=self.reasons.__getitem__, default="it has no operator that has a kernel")
        message += f". Main reason: {main_reason}"
        if missed:
            named = "; ".join(missed[:_MAX_NAMED]) + ("; ..." if missed[_MAX_NAMED:] else "")
            message += f". Missed: {named}" + ("" if main_reason == self.miss_reason else f" ({self.miss_reason})")
        log.warning("%s. See tunefarm.backend_reports()", message)


class _Handle:
    def __init__(self, tally: _Tally) -> None:
        self.tally = tally


def _model_frame() -> FrameType | None:
    """The outermost call of something that `torch.compile` returned."""
    frame, found = inspect.currentframe(), None
    while frame:
        if frame.f_globals is vars(eval_frame) and isinstance(frame.f_locals.get("self"), eval_frame.OptimizeContext):
            found = frame
        frame = frame.f_back
    return found
