import numpy as np

from tunefarm.search.finals import choose_winner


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
