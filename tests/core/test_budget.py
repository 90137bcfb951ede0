import math

import pytest

from tunefarm import InputError, matmul
from tunefarm.core.budget import Budget
from tunefarm.core.trial import run_limit_s


def test_a_job_ends_at_whichever_limit_comes_first():
    assert Budget().trials_left(56, 1e6) == 200
    assert Budget(trials=10, seconds=5).trials_left(3, 4.9) == 7
    assert Budget(trials=10, seconds=5).trials_left(3, 5.0) == 0
    assert Budget(seconds=5).trials_left(5000, 4.9) > 0


def test_the_default_schedule_is_measured_however_late():
    assert Budget(seconds=0.001).trials_left(0, 10) == 1


@pytest.mark.parametrize(
    "options",
    [{"trials": 0}, {"trials": 2.5}, {"trials": 2**70}, {"seconds": -1}, {"seconds": math.nan}, {"seed": 2**64}],
)
def test_impossible_budgets_are_refused(options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        Budget(**options)


def test_the_run_limit_grows_with_the_workload():
    large = matmul(8192, 8192, 8192)
    five_calls_at_one_gflops_s = 5 * large.flops / 1e9
    assert run_limit_s(matmul(8, 8, 8)) < 11 < five_calls_at_one_gflops_s < run_limit_s(large)
