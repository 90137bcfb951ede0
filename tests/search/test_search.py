import random

import numpy as np
import pytest

from tunefarm.core.trial import Observation
from tunefarm.kernels.space import Knob, Space
from tunefarm.model.speeds import train_shared
from tunefarm.search.evolution import predict, propose
from tunefarm.search.finals import choose_winner
from tunefarm.search.ranking import Ranker


class Bowl(Space):
    """Its analytic policy is blind, so only learning can find the bottom."""

    template, version = "bowl", 1

    def __init__(self, knobs=8, values=10):
        self.knobs = [Knob(f"k{number}", tuple(range(values))) for number in range(knobs)]

    def default(self):
        return {knob.name: 0 for knob in self.knobs}

    def repair(self, config):
        return config

    def estimate(self, config):
        return 1.0

    def features(self, config, resources=None):
        return {**config, "estimate": 1.0}

    def render(self, config):
        raise NotImplementedError


def latency_us(config):
    return None if config["k0"] == 9 else 10 + sum((value - 6) ** 2 for value in list(config.values())[:4]) / 4


def search(space, trials, seed, rank=Ranker):
    history, rng = [], random.Random(seed)
    while len(history) < trials:
        taken = {space.schedule(trial.config).digest for trial in history}
        configs = propose(space, rank(space, history), history, taken, min(6, trials - len(history)), rng)
        if not configs:
            break
        history += [Observation(config, latency_us(config)) for config in configs]
    return history


def best_us(history):
    return min(trial.latency_us or np.inf for trial in history)


def test_the_model_steers_the_search_past_the_same_search_without_it():
    def blind(space, history):
        return lambda configs: np.random.default_rng(len(history)).random(len(configs))

    guided, unguided = (
        np.mean([best_us(search(Bowl(), 48, seed, rank)) for seed in range(6)]) for rank in (Ranker, blind)
    )
    assert guided < unguided


def test_what_other_jobs_measured_gives_a_good_guess_with_no_trial():
    space, rng = Bowl(), random.Random(0)
    configs = [space.sample(rng) for _ in range(400)]
    halves = [(configs[:200], 1), (configs[200:], 1000)]
    shared = train_shared(
        ([space.features(one) for one in half], [latency_us(one) and scale * latency_us(one) for one in half])
        for half, scale in halves
    )
    assert latency_us(predict(space, Ranker(space, shared=shared))) < 14
    assert predict(space, Ranker(space)) == space.default()


def test_a_space_of_three_ends_after_three_trials():
    assert sorted(trial.config["k0"] for trial in search(Bowl(1, 3), 100, 0)) == [0, 1, 2]


@pytest.mark.parametrize("trials", [1, 2, 30])
def test_the_default_comes_first_and_nothing_comes_twice(trials):
    history = search(Bowl(), trials, 0)
    assert history[0].config == Bowl().default()
    assert len({str(trial.config) for trial in history}) == trials


def test_a_seed_repeats_a_search():
    assert search(Bowl(), 20, 3) == search(Bowl(), 20, 3) != search(Bowl(), 20, 4)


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
