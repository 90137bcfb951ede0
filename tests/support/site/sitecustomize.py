"""On the PYTHONPATH of an agent's child, this cuts its warm-up, sampling and final round to a fifth of their time.

The timer's clock only says when to stop. Kernels are timed by another, so their times stay true.
"""

import time

from tunefarm_agent.timing import Timer

Timer.__init__.__defaults__ = (lambda: 5 * time.perf_counter(),)
