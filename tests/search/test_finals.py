import numpy as np
import pytest

from tunefarm.core.trial import Measurement, Observation, Outcome
from tunefarm.search.finals import choose_winner, contenders, paired_latency_us


def noisy(rng, latency, rounds=25):
    return list(latency * (1 + 0.05 * rng.standard_normal(rounds)))


def test_an_incumbent_survives_a_rival_one_percent_ahead_under_five_percent_noise():
    rng = np.random.default_rng(0)
    winners = [choose_winner({0: noisy(rng, 100), 1: noisy(rng, 99)}, incumbent=0) for _ in range(300)]
    assert sum(winners) <= 6


def test_a_clear_gain_replaces_the_incumbent_even_while_the_device_drifts():
    drift = np.linspace(1, 2, 25)
    assert choose_winner({0: list(100 * drift), 1: list(96 * drift), 2: list(98 * drift)}, incumbent=0) == 1
    assert choose_winner({1: list(100 * drift), 2: list(99.8 * drift)}) == 2


def test_a_kernel_that_is_a_little_slower_than_the_default_seldom_wins_by_luck():
    rng = np.random.default_rng(0)
    rounds = [{0: noisy(rng, 100, 100), 1: noisy(rng, 101, 100), 2: noisy(rng, 101, 100)} for _ in range(300)]
    assert sum(choose_winner(one, default=0) != 0 for one in rounds) <= 6
    assert sum(choose_winner(one) != 0 for one in rounds) > 30


def test_an_incumbent_that_the_default_beats_does_not_stay():
    assert choose_winner({0: [100.8] * 9, 1: [100.0] * 9}, incumbent=0) == 0
    assert choose_winner({0: [100.8] * 9, 1: [100.0] * 9}, incumbent=0, default=1) == 1


def test_a_finalist_that_dropped_out_before_the_host_slowed_neither_wins_nor_looks_faster():
    lasted, dropped = (100.0,) * 5 + (200.0,) * 20, (120.0,) * 5
    assert choose_winner({0: dropped, 1: lasted}, default=0) == 1
    assert paired_latency_us(Measurement(Outcome.OK, dropped), Measurement(Outcome.OK, lasted)) == pytest.approx(240)


def test_only_trials_near_the_best_are_finalists_but_the_runner_up_always_is():
    def among(*latencies_us):
        return [one["n"] for one in contenders([Observation({"n": n}, own) for n, own in enumerate(latencies_us)])]

    assert among(105, None, 100, 200, 110) == [2, 0, 4]
    assert among(100, 300, 900) == [0, 1]
