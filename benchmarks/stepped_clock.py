"""Runs the `tunefarm` command with a wall clock that is off by the seconds in a file, which may change as it runs.

python -m benchmarks.stepped_clock FILE WORDS...

Only tunefarm's own code sees it. gRPC and Ray compare Python's clock with that of their C++ halves, which cannot be
stepped for one process.
"""

import mmap
import sys
import time
from pathlib import Path

from tunefarm.__main__ import main

if __name__ == "__main__":
    with Path(sys.argv.pop(1)).open("rb") as file:
        offset_s = memoryview(mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")
    true_time = time.time

    def stepped_time():
        ours = sys._getframe(1).f_globals.get("__name__", "").startswith("tunefarm")
        return true_time() + (offset_s[0] if ours else 0)

    time.time = stepped_time
    main()
