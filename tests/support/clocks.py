"""Steps the wall clock as the tracker sees it. gRPC reckons its deadlines from `time.time`, so that itself stays."""

import sys
import time
from types import SimpleNamespace


def step_wall_clock(monkeypatch, step_s):
    stepped = SimpleNamespace(**{**vars(time), "time": lambda: time.time() + step_s})
    for name, module in list(sys.modules.items()):
        if name.startswith("tunefarm_tracker") and hasattr(getattr(module, "time", None), "monotonic"):
            monkeypatch.setattr(module, "time", stepped)
