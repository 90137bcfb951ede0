"""Runs the `tunefarm` command with a wall clock that is off by the seconds in a file, which may change as it runs.

python -m benchmarks.stepped_clock FILE WORDS...
"""

import mmap
import sys
import time
from pathlib import Path

from tunefarm.__main__ import main

if __name__ == "__main__":
    with Path(sys.argv.pop(1)).open("rb") as file:
        offset_s = memoryview(mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + offset_s[0] * 10**9
    time.time = lambda: time.time_ns() / 1e9
    main()
