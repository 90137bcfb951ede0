"""TUNEFARM_TEST_SCALE=20 tries twenty times as many random kernels, on the CPU and in the interpreter."""

import os

SCALE = int(os.environ.get("TUNEFARM_TEST_SCALE", "1"))
