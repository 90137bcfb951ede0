"""How much a job may spend, and its other options."""

import math
import numbers
from dataclasses import dataclass

from tunefarm.core.errors import InputError
from tunefarm.core.sizes import positive_int

MAX_UNBUDGETED_TRIALS = 256
"""A job with no budget stops sooner, once its best time plateaus."""
_MAX_BUDGET = 10**9


@dataclass(frozen=True)
class Budget:
    """The job ends at whichever of `trials` and `seconds` comes first."""

    trials: int | None = None
    seconds: float | None = None
    seed: int | None = None
    run_timeout_s: float | None = None
    priority: int = 0
    remeasure: bool = False
    stops_early: bool = False
    """The budget is only a limit: the job stops as one without a budget does."""

    def __post_init__(self) -> None:
        if self.trials is not None and positive_int("--trials", self.trials) > _MAX_BUDGET:
            raise InputError(f"--trials is {self.trials}; give at most {_MAX_BUDGET:,}")
        for name, value in (("--seconds", self.seconds), ("--run-timeout", self.run_timeout_s)):
            if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) <= _MAX_BUDGET):
                raise InputError(f"{name} is {value!r}; give a number of seconds above 0 and at most {_MAX_BUDGET:,}")
        whole = isinstance(self.seed, numbers.Integral) and not isinstance(self.seed, bool)
        if self.seed is not None and not (whole and abs(int(self.seed)) < 2**63):
            raise InputError(f"--seed is {self.seed!r}; give a whole number of at most 18 digits")
        if not (isinstance(self.priority, numbers.Integral) and abs(int(self.priority)) <= 100):
            raise InputError(f"--priority is {self.priority!r}; give a whole number from -100 to 100")

    @property
    def takes_cached(self) -> bool:
        return not (self.given or self.remeasure)

    @property
    def given(self) -> bool:
        return self.trials is not None or self.seconds is not None

    def trials_left(self, trials: int, spent_s: float) -> int:
        """Returns how many more trials may run. The first, which is the default schedule's, runs however late."""
        if spent_s >= (self.seconds or math.inf):
            return int(trials == 0)
        return (self.trials or (_MAX_BUDGET if self.given else MAX_UNBUDGETED_TRIALS)) - trials
