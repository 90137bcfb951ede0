"""Runs only gpu-check's test of the PyTorch backend, in this process, so that a failure has its traceback."""

import sys

from tunefarm.gpu_check.pytorch_backend import check
from tunefarm_agent.gpu.bench import GpuBench
from tunefarm_agent.gpu.session import GpuSession
from tunefarm_agent.timing import Timer

if __name__ == "__main__":
    session = GpuSession(int(sys.argv[1]) if sys.argv[1:] else 0)
    print(check(f"cuda:{session.gpu.ordinal}", session.gpu.target, lambda one: GpuBench(one, Timer(), session)))
